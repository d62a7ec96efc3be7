import { fetchWithToken } from "./token.js";

const REFRESH_MILLISECONDS = 1000;
const pipelines = document.getElementById("pipelines");
const notice = document.getElementById("notice");

function show(html) {
  const scrolled = [...pipelines.querySelectorAll("figure")].map((figure) => figure.scrollLeft);
  pipelines.innerHTML = html; // The server has escaped every name.
  pipelines.querySelectorAll("figure").forEach((figure, index) => {
    figure.scrollLeft = scrolled[index] ?? 0;
  });
}

async function refresh() {
  try {
    const html = await (await fetchWithToken("status")).text();
    // Redrawing would drop the text that someone is selecting.
    if (!getSelection().toString()) show(html);
    notice.textContent = "";
  } catch (error) {
    notice.textContent = `Not live: ${error.message}`;
  }
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
}
