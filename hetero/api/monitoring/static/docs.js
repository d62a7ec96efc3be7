import { authorization, fetchWithToken } from "./token.js";

try {
  const response = await fetchWithToken("openapi.json");
  SwaggerUIBundle({
    spec: await response.json(),
    dom_id: "#swagger-ui",
    tryItOutEnabled: true,
    validatorUrl: null, // The default is a service on another host.
    requestInterceptor: (request) => {
      request.headers = { ...authorization(), ...request.headers };
      return request;
    },
  });
} catch (error) {
  document.getElementById("notice").textContent = `Cannot load the API: ${error.message}`;
}
