// The page's frame: its views, the API key, and whether the server answers.

import { apiKey, connection, get } from "./api.js";
import "./chat.js";
import { find, setText } from "./dom.js";
import { setModel } from "./extract.js";
import { listPrograms } from "./programs.js";

const keyForm = find("#key-form", HTMLFormElement);
const key = find("#key", HTMLInputElement);
const offline = find("#offline", HTMLElement);

function showView() {
  const links = [...document.querySelectorAll("nav a")].filter((link) => link instanceof HTMLAnchorElement);
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    find(`${link.hash}-view`, HTMLElement).hidden = link !== current;
  }
}

async function connect() {
  try {
    const [models, programs] = await Promise.all([get("v1/models"), get("v1/programs")]);
    setText("#model", models.data[0].id);
    setModel(models.data[0].id);
    listPrograms(programs.data);
  } catch {
    // The connection's events have said why.
  }
}

connection.addEventListener("online", () => {
  keyForm.hidden = offline.hidden = true;
});
connection.addEventListener("offline", () => {
  offline.hidden = false;
});
connection.addEventListener("unauthorized", () => {
  keyForm.hidden = false;
  offline.hidden = true;
  setText("#key-error", apiKey.get() ? "The server refused that key." : "");
  key.focus();
});
keyForm.onsubmit = (event) => {
  event.preventDefault();
  apiKey.set(key.value.trim());
  connect();
};
find("#reconnect", HTMLElement).onclick = connect;
addEventListener("hashchange", showView);
showView();
connect();
