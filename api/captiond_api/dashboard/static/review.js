// The Review page: accept, edit or skip captions, with keyboard shortcuts.

import { callApi, clearError, parsePage, refreshContent, showError } from "./common.js";

const getForm = () => document.querySelector("form.review");
let isBusy = false;

// Saves `caption` and shows the next item. null reverts to the model's caption; undefined skips.
async function submitReview(caption) {
  if (isBusy) return;
  isBusy = true;
  const { itemId, nextUrl } = getForm().dataset;
  try {
    if (caption !== undefined) {
      await callApi("PATCH", `/v1/items/${itemId}`, { caption, expected_caption: getForm().elements.caption.defaultValue });
      const status = document.getElementById("save-status");
      status.textContent = caption === null ? "Reverted to the model's caption. " : `Saved “${caption}” `;
      if (nextUrl) status.append(Object.assign(document.createElement("a"), { href: `/review?item=${itemId}`, text: "Change it" }));
    }
    document.activeElement.blur();
    await refreshContent(nextUrl || location.href);
    if (nextUrl) history.replaceState(null, "", nextUrl);
    clearError();
  } catch (error) {
    showError(error);
    if (error.code === "caption_conflict") await loadCurrentCaption(itemId);
  } finally {
    isBusy = false;
  }
}

// Sets only defaultValue, so the user's edits remain and the next save replaces the current caption.
async function loadCurrentCaption(itemId) {
  const page = await parsePage(await fetch(`/review?item=${itemId}`));
  getForm().elements.caption.defaultValue = page.querySelector("form.review textarea").defaultValue;
  updateSaveLabel();
}

function updateSaveLabel() {
  const { caption, save } = getForm().elements;
  save.firstElementChild.textContent = caption.value === caption.defaultValue ? "Accept" : "Save";
}

function startEditing() {
  const { caption } = getForm().elements;
  caption.focus();
  caption.setSelectionRange(caption.value.length, caption.value.length);
}

function discardEdits() {
  getForm().reset();
  getForm().elements.caption.blur();
  updateSaveLabel();
}

const saveCaption = () => getForm().requestSubmit();
const skipItem = () => getForm().dataset.nextUrl && submitReview();
const buttonActions = { edit: startEditing, skip: skipItem, revert: () => submitReview(null) };

document.addEventListener("submit", (event) => {
  event.preventDefault();
  submitReview(getForm().elements.caption.value.trim());
});
document.addEventListener("click", ({ target }) => buttonActions[target.closest("form.review button")?.name]?.());
document.addEventListener("input", updateSaveLabel);

document.addEventListener("keydown", (event) => {
  if (!getForm() || event.altKey || event.isComposing) return;
  const isEditing = event.target === getForm().elements.caption;
  const shortcuts = isEditing
    ? { enter: !event.shiftKey && saveCaption, escape: discardEdits }
    : { a: saveCaption, e: startEditing, s: skipItem };
  const action = shortcuts[event.key.toLowerCase()];
  if (!action || (!isEditing && (event.ctrlKey || event.metaKey))) return;
  event.preventDefault();
  if (!event.repeat) action(); // key auto-repeat must not accept captions that were never displayed
});
