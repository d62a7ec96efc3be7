import { fetchWithToken } from "./token.js";

const REFRESH_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 3000;
const pipelines = document.getElementById("pipelines");
const notice = document.getElementById("notice");
const signIn = document.getElementById("sign-in");

let answeredAt = new Date(); // The page itself was the first answer.
let shownAt = answeredAt;

function show(html) {
  const scrolled = [...pipelines.querySelectorAll("figure")].map((figure) => figure.scrollLeft);
  pipelines.innerHTML = html; // The server has escaped every name.
  pipelines.querySelectorAll("figure").forEach((figure, index) => {
    figure.scrollLeft = scrolled[index] ?? 0;
  });
  shownAt = answeredAt;
  pipelines.classList.remove("stale");
  notice.textContent = "";
}

function markStale(reason) {
  const text = `Not live: ${reason}.`;
  if (notice.textContent !== text) notice.textContent = text; // Screen readers tell each change.
  pipelines.classList.add("stale");
  for (const state of pipelines.querySelectorAll(".state:not(.unknown)")) {
    state.className = "state unknown";
    state.textContent = "unknown";
  }
}

function markUnreachable(cause) {
  markStale(`the server has been unreachable since ${answeredAt.toLocaleString()} (${cause})`);
}

async function refresh() {
  // A frozen server takes the request and says nothing. A slow one may yet answer.
  const watch = setInterval(() => {
    if (signIn.hidden) markUnreachable("it does not answer");
    else notice.textContent = "";
  }, PATIENCE_MILLISECONDS);
  try {
    const html = await (await fetchWithToken("status")).text();
    answeredAt = new Date();
    // Redrawing would drop the text that someone is selecting.
    if (!getSelection().toString()) show(html);
    else if (answeredAt - shownAt > PATIENCE_MILLISECONDS) {
      markStale(`paused since ${shownAt.toLocaleString()}, while text is selected`);
    }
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
