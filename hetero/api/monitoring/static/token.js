// The token is kept for this tab only, and travels in a header, never in a cookie or an address.
const KEY = "hetero-token";

export function authorization() {
  const token = sessionStorage.getItem(KEY);
  if (!token) return {};
  // A header's value is bytes, one to a character, and the server compares UTF-8.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` };
}

export async function fetchWithToken(path) {
  for (;;) {
    const response = await fetch(path, {
      headers: authorization(),
      signal: AbortSignal.timeout(15000),
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(`the server answered ${response.status}`);
    sessionStorage.setItem(KEY, await askForToken());
  }
}

function askForToken() {
  const form = document.getElementById("sign-in");
  const field = document.getElementById("token");
  document.querySelector("main").replaceChildren();
  document.getElementById("refused").hidden = !sessionStorage.getItem(KEY);
  form.hidden = false;
  field.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(field.value.trim());
      form.reset();
      form.hidden = true;
    };
  });
}
