// The token is kept for this tab only, and travels in a header, never in a cookie or an address.
const KEY = "hetero-token";
const form = document.getElementById("sign-in");
const signOut = document.getElementById("sign-out");

signOut.hidden = !sessionStorage.getItem(KEY);
signOut.onclick = () => {
  sessionStorage.removeItem(KEY);
  location.reload(); // Nothing that the token fetched stays on the page.
};

// As `fetch`, but it asks for the token until the server accepts one.
export async function fetchWithToken(address, options = () => ({})) {
  for (let token = sessionStorage.getItem(KEY); ; token = await askForToken(token)) {
    const request = options();
    const headers = new Headers(request.headers);
    // A header's value is bytes, one to a character, and the server compares UTF-8.
    const bytes = String.fromCharCode(...new TextEncoder().encode(token ?? ""));
    if (token) headers.set("Authorization", `Bearer ${bytes}`);
    const response = await fetch(address, { ...request, headers });
    if (response.status !== 401) {
      if (token !== null && signOut.hidden) sessionStorage.setItem(KEY, token);
      signOut.hidden = token === null;
      return response;
    }
  }
}

export async function fetchText(address) {
  const response = await fetchWithToken(address, () => ({ signal: AbortSignal.timeout(15000) }));
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response.text();
}

function askForToken(refused) {
  const field = document.getElementById("token");
  sessionStorage.removeItem(KEY);
  signOut.hidden = true;
  document.getElementById("refused").hidden = refused === null;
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
