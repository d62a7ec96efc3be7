import { fetchText, fetchWithToken } from "./token.js";

// Swagger UI's own Authorize buttons take any token without trying it.
const components = { AuthorizeBtnContainer: () => null, authorizeOperationBtn: () => null };

try {
  SwaggerUIBundle({
    spec: JSON.parse(await fetchText("openapi.json")),
    dom_id: "#swagger-ui",
    tryItOutEnabled: true,
    validatorUrl: null, // The default is a service on another host.
    plugins: [() => ({ components })],
    requestInterceptor: (request) => {
      // The page shows this request as a curl command, so the real token is put in later.
      const isSignedIn = !document.getElementById("sign-out").hidden;
      if (isSignedIn) request.headers.Authorization = "Bearer <token>";
      request.userFetch = (address, options) => fetchWithToken(address, () => options);
      return request;
    },
  });
} catch (error) {
  document.getElementById("notice").textContent = `Cannot load the API: ${error.message}`;
}
