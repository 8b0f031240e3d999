// The "Try it" page: captions for dropped, pasted or selected files and URLs.

import { callApi, clearError, showError } from "./common.js";

const form = document.getElementById("try");
const cloneTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const formatPercent = (probability) => `${Math.round(100 * probability)}%`;
let requestQueue = Promise.resolve(); // requests run sequentially, so latencies exclude queueing

async function captionFile(file, options) {
  const body = new FormData();
  body.append("options", JSON.stringify(options));
  body.append("image", file);
  const result = await callApi("POST", "/v1/captions", body);
  return { ...result, id: `${result.job_id}.0`, latencyMs: result.latency_ms };
}

async function captionUrl(url, options) {
  const job = await callApi("POST", "/v1/jobs", { images: [url], options }, { Prefer: "wait=30" });
  const [item] = (await callApi("GET", `/v1/jobs/${job.id}/items`)).items;
  if (item.caption) return { ...item, latencyMs: item.timings_ms.total };
  throw new Error(item.error?.message ?? `The job has not finished yet. See Jobs for its progress. ${job.waiting_reason ?? ""}`);
}

function readOptions() {
  const options = {};
  for (const { name, value, dataset } of form.querySelectorAll("[data-type]")) {
    if (!value) continue;
    if (dataset.type === "number") options[name] = Number(value);
    else if (dataset.type === "boolean") options[name] = value === "true";
    else options[name] = value;
  }
  return options;
}

function showDecodingDetails({ candidates, trace }, modelResult) {
  const [candidateList, traceTable] = modelResult.querySelectorAll(".candidates, .trace");
  for (const { caption, score } of candidates ?? []) {
    candidateList.appendChild(document.createElement("li")).textContent = `${caption} (${score.toFixed(2)})`;
  }
  for (const { token, probability, rivals } of trace ?? []) {
    const row = traceTable.tBodies[0].insertRow();
    const alternatives = rivals.map((alternative) => `${alternative.token.trim()} ${formatPercent(alternative.probability)}`);
    for (const text of [token, formatPercent(probability), alternatives.join(" · ")]) row.insertCell().textContent = text;
  }
  candidateList.hidden = !candidates;
  traceTable.hidden = !trace;
}

function buildImageTag(source, caption) {
  const escapeHtml = (text) => text.replace(/[&<>"]/g, (character) => `&#${character.charCodeAt()};`);
  return `<img src="${escapeHtml(source)}" alt="${escapeHtml(caption)}">`;
}

async function copyToClipboard(text, button) {
  if (!navigator.clipboard) return prompt("Copy this:", text); // the Clipboard API requires HTTPS
  await navigator.clipboard.writeText(text).catch(showError);
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
}

async function captionImage(image, options, imageResult, modelResult) {
  const [caption, summary, buttons] = modelResult.children;
  try {
    const result = await (image instanceof File ? captionFile : captionUrl)(image, options);
    caption.className = "caption";
    caption.textContent = result.caption;
    summary.textContent += ` · ${Math.round(result.latencyMs)} ms${result.cached ? " · cached" : ""}`;
    summary.textContent += ` · confidence ${result.confidence.toFixed(2)}${result.truncated ? " · truncated" : ""}`;
    showDecodingDetails(result, modelResult);
    Object.assign(imageResult.querySelector("img"), { src: `/v1/items/${result.id}/thumbnail`, hidden: false });
    const clipboardTexts = { text: result.caption, tag: buildImageTag(image.name ?? image, result.caption) };
    for (const button of buttons.children) button.onclick = () => copyToClipboard(clipboardTexts[button.name], button);
    buttons.hidden = false;
  } catch (error) {
    caption.className = "caption error";
    caption.textContent = error.message;
  }
}

function enqueueImages(images) {
  const models = new FormData(form).getAll("model");
  if (!models.length) return showError(new Error("Choose at least one model."));
  clearError();
  const options = readOptions();
  const imageResults = images.map((image) => {
    const imageResult = cloneTemplate("image-result");
    imageResult.querySelector("h2").textContent = image.name ?? image;
    for (const model of models) {
      const modelResult = imageResult.querySelector(".model-results").appendChild(cloneTemplate("model-result"));
      modelResult.querySelector("small").textContent = model.split("/").pop();
      requestQueue = requestQueue.then(() => captionImage(image, { ...options, model }, imageResult, modelResult));
    }
    return imageResult;
  });
  document.getElementById("image-results").prepend(...imageResults);
}

// A text input joins pasted lines with spaces, and a URL may contain spaces, so split before a scheme.
const splitUrls = (text) => text.trim().split(/\s+(?=https?:\/\/)/i).filter(Boolean);

function handleDataTransfer(event, transfer) {
  const text = transfer.getData("text/plain");
  const isPasteIntoInput = event.type === "paste" && event.target === form.elements.urls;
  if (!transfer.files.length && (isPasteIntoInput || !/^\s*https?:\/\//i.test(text))) return;
  event.preventDefault();
  enqueueImages(transfer.files.length ? [...transfer.files] : splitUrls(text));
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const urls = splitUrls(form.elements.urls.value);
  form.elements.urls.value = "";
  if (urls.length) enqueueImages(urls);
  else form.elements.files.click();
});
form.elements.files.addEventListener("change", ({ target }) => {
  enqueueImages([...target.files]);
  target.value = "";
});
document.addEventListener("paste", (event) => handleDataTransfer(event, event.clipboardData));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => handleDataTransfer(event, event.dataTransfer));
