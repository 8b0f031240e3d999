// Functions shared by all pages: API requests, error display and partial page refresh.

const csrfToken = document.querySelector("meta[name=csrf-token]")?.content ?? "";

// Resolves to the response's JSON. Rejects with an Error whose message can be shown to the user.
export async function callApi(method, path, body, headers = {}) {
  let response;
  try {
    response = await fetch(path, {
      method,
      headers: { "X-CSRF-Token": csrfToken, ...headers },
      body: body instanceof FormData ? body : body && JSON.stringify(body),
    });
  } catch {
    throw new Error("The service did not respond, or closed the connection. A file over the size limit can cause this.");
  }
  if (response.status === 401) location.reload();
  const payload = await response.json().catch(() => null);
  if (response.ok) return payload;
  const reason = payload?.field ? payload.detail.replace(`${payload.field}: `, "") : payload?.detail;
  const message = reason ?? `A proxy in front of captiond responded with ${response.status} ${response.statusText}.`;
  throw Object.assign(new Error(message), { code: payload?.code });
}

export function showError(error) {
  const alert = document.getElementById("alert");
  alert.textContent = error.message;
  alert.hidden = false;
  alert.scrollIntoView({ block: "nearest" });
}

export function clearError() {
  Object.assign(document.getElementById("alert"), { textContent: "", hidden: true });
}

export function localizeTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

export async function parsePage(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Replaces #content with the version at `url`, and keeps the keyboard focus.
export async function refreshContent(url = location.href) {
  const response = await fetch(url);
  if (response.redirected) return location.assign(response.url);
  const newContent = (await parsePage(response)).getElementById("content");
  const oldContent = document.getElementById("content");
  if (!newContent) throw new Error("This page could not be refreshed.");
  localizeTimes(newContent);
  if (newContent.outerHTML === oldContent.outerHTML) return;
  const focusedHtml = oldContent.contains(document.activeElement) && document.activeElement.outerHTML;
  oldContent.replaceWith(newContent);
  const controls = [...newContent.querySelectorAll("a, button")];
  controls.find((control) => control.outerHTML === focusedHtml)?.focus({ preventScroll: true });
}
