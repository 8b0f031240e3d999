// Behavior common to all pages. A button or form with data-request="METHOD /path" calls the API.

import { callApi, clearError, localizeTimes, refreshContent, showError } from "./common.js";

const REFRESH_INTERVAL_MS = 2000;

// The API rejects a deletion that would remove corrections. Repeat it if the user confirms.
async function callWithConfirmation(method, path, body) {
  try {
    return await callApi(method, path, body);
  } catch (error) {
    if (error.code !== "has_corrections" || !confirm(`${error.message} Continue?`)) throw error;
    return callApi(method, `${path}?delete_corrections=true`, body);
  }
}

async function sendRequest(element, body) {
  const { request, confirm: confirmation, redirect } = element.dataset;
  if (element.ariaBusy || (confirmation && !confirm(confirmation))) return;
  element.ariaBusy = "true";
  try {
    const payload = await callWithConfirmation(...request.split(" "), body);
    clearError();
    if (redirect) return location.assign(redirect.replace("{id}", payload?.id));
    for (const output of element.querySelectorAll("output")) {
      output.value = payload[output.name];
      output.closest("[data-response]").hidden = false;
    }
    await refreshContent();
  } catch (error) {
    showError(error);
  } finally {
    element.ariaBusy = null;
  }
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-request]");
  if (button) sendRequest(button);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.dataset.request) return;
  event.preventDefault();
  const body = {};
  for (const input of form.querySelectorAll("input")) {
    body[input.name] = input.type === "checkbox" ? input.checked : input.value.trim();
  }
  sendRequest(form, body);
});

// Keep empty filters out of the query string.
for (const form of document.querySelectorAll("form[data-omit-empty]")) {
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  });
}

for (const input of document.querySelectorAll("[data-local-timezone]")) {
  input.value = Intl.DateTimeFormat().resolvedOptions().timeZone;
}

async function refreshPeriodically() {
  const shouldRefresh = document.querySelector("[data-auto-refresh]") && !document.hidden && getSelection().isCollapsed;
  if (shouldRefresh) {
    const isRefreshed = await refreshContent().then(() => true, () => false);
    document.body.classList.toggle("stale", !isRefreshed);
  }
  setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
}

localizeTimes(document);
setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
