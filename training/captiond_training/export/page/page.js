// The page's controls. The model runs in a worker, so that inference does not block the UI thread.
const captionOutput = document.querySelector("#caption");
const statusLine = document.querySelector("#status");
const optionsForm = document.querySelector("#options");
const fileInput = document.querySelector("#file");
const preview = document.querySelector("img");
const worker = new Worker("worker.js", { type: "module" });
let currentFile, device, fileId = 0, requestId = 0;

function requestCaption(file = currentFile) {
  if (!file) return;
  if (file !== currentFile) {
    currentFile = file;
    fileId++;
    URL.revokeObjectURL(preview.src);
    preview.src = URL.createObjectURL(file);
  }
  captionOutput.value = "";
  requestId++;
  if (!device || !optionsForm.reportValidity()) return;
  statusLine.textContent = "Captioning…";
  worker.postMessage({ requestId, file, fileId, numBeams: Number(optionsForm.beams.value), maxTokens: Number(optionsForm.tokens.value) });
}

function initializeControls(config) {
  for (let numBeams = 1; numBeams <= config.maxBeams; numBeams++)
    optionsForm.beams.add(new Option(numBeams > 1 ? `Beam of ${numBeams}` : "Greedy", numBeams, false, numBeams === config.defaultBeams));
  Object.assign(optionsForm.tokens, { value: config.defaultMaxTokens, max: config.maxTokensLimit });
  optionsForm.hidden = false;
  device = config.device;
  statusLine.textContent = `Ready, on ${device}.`;
  requestCaption();
}

worker.onmessage = ({ data: message }) => {
  if (message.config) return initializeControls(message.config);
  if (message.requestId && message.requestId !== requestId) return;
  captionOutput.value = message.text ?? "";
  statusLine.textContent = message.error ?? `${message.truncated ? "Truncated at the token limit. " : ""}${message.seconds.toFixed(2)} s, on ${device}.`;
};
worker.onerror = () => statusLine.textContent = "The model could not be started in this browser.";
statusLine.textContent = "Loading the model…";

fileInput.onchange = () => requestCaption(fileInput.files[0]);
optionsForm.onchange = () => requestCaption();
optionsForm.onsubmit = document.ondragover = event => event.preventDefault();
document.ondrop = event => { event.preventDefault(); requestCaption(event.dataTransfer.files[0]); };
document.onpaste = event => event.clipboardData.files.length && requestCaption(event.clipboardData.files[0]);
