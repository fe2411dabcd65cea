// Opens the request that the address names, and looks again for one that has not yet ended.

import { get } from "./api.js";
import { markChosen } from "./list.js";
import { requestView } from "./request.js";
import { $, el } from "./view.js";

let chosen = { hash: "", settled: true };

function idIn(hash) {
  try {
    return decodeURIComponent(hash.slice(1));
  } catch {
    return hash.slice(1); // Typed by hand, with a bare percent sign.
  }
}

function say(id, text) {
  if ($("#story > .quiet")?.textContent === text) return;
  const title = el("h2", "", "Request", el("small", "mono", id));
  $("#story").replaceChildren(title, el("p", "quiet", text));
}

function open(hash) {
  const from = $("#requests .chosen a");
  chosen = { hash, settled: !hash };
  $("#request").hidden = !hash;
  $("#story").replaceChildren();
  markChosen();
  if (!hash) return from?.focus();
  say(idIn(hash), "Loading…");
  $("#request").focus();
}

export async function showChosen() {
  if (location.hash !== chosen.hash) open(location.hash);
  const mine = chosen;
  if (mine.settled) return;
  mine.settled = true;
  try {
    const request = await get("request", { id: idIn(mine.hash) });
    if (mine !== chosen) return;
    $("#story").replaceChildren(...requestView(request));
    $("#request").scrollIntoView({ block: "nearest" });
    const edge = $(".tokens .computed");
    if (edge) edge.parentNode.scrollTop = edge.offsetTop - edge.parentNode.clientHeight / 2;
  } catch (error) {
    mine.settled = false;
    if (mine === chosen) say(idIn(mine.hash), error.message);
  }
}

function close() {
  history.pushState(null, "", location.pathname); // An empty hash would scroll to the top.
  showChosen();
}

$("#close").onclick = close;
addEventListener("keydown", ({ key }) => key === "Escape" && chosen.hash && close());
addEventListener("hashchange", showChosen);
