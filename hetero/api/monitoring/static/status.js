import { patch } from "./patch.js";
import { fetchText } from "./token.js";

const REFRESH_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 3000;
const pipelines = document.getElementById("pipelines");
const notice = document.getElementById("notice");
const signIn = document.getElementById("sign-in");

let answeredAt = new Date(); // The page itself was the first answer.

function show(html) {
  const fresh = document.createElement("template");
  fresh.innerHTML = html; // The server has escaped every name.
  patch(pipelines, fresh.content);
  answeredAt = new Date();
  pipelines.classList.remove("stale");
  notice.textContent = "";
}

function markUnreachable(cause) {
  const since = answeredAt.toLocaleString();
  const text = `Not live: the server has been unreachable since ${since} (${cause}).`;
  if (notice.textContent !== text) notice.textContent = text; // Screen readers tell each change.
  pipelines.classList.add("stale");
  for (const state of pipelines.querySelectorAll(".state:not(.unknown)")) {
    state.className = "state unknown";
    state.dataset.key = "unknown";
    state.textContent = "unknown";
  }
}

async function refresh() {
  // A frozen server takes the request and says nothing. A slow one may yet answer.
  const watch = setInterval(() => {
    if (signIn.hidden) markUnreachable("it does not answer");
    else notice.textContent = "";
  }, PATIENCE_MILLISECONDS);
  try {
    show(await fetchText("status"));
  } catch (error) {
    const causes = { TimeoutError: "it does not answer", TypeError: "the connection failed" };
    markUnreachable(causes[error.name] ?? error.message);
  } finally {
    clearInterval(watch);
  }
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
}
