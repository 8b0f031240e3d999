// Loads the ONNX graphs of a trained encoder-decoder or a ViT-GPT-2, and serves caption requests.
import { decodePixels } from "./pixels.js";
import { runBeamSearch } from "./search.js";

// Only a trained encoder-decoder has a `prefillSession`.
let config, ort, encoderSession, prefillSession, decodeSession;

async function loadModel() {
  config = await (await fetch("model/captiond.json")).json();
  const { graphs } = config, adapter = await navigator.gpu?.requestAdapter();
  ort = await import(`./runtime/ort.${adapter ? "webgpu" : "wasm"}.min.mjs`);
  const createSession = (path, provider = "wasm") => ort.InferenceSession.create(path, { executionProviders: [provider], logSeverityLevel: 3 });
  // Only the encoder is faster on a GPU: decode steps are small and sequential.
  encoderSession = adapter && await createSession(graphs.encodeOnGpu ?? graphs.encode, "webgpu").catch(console.warn);
  const device = encoderSession ? "WebGPU" : "WebAssembly";
  encoderSession ||= await createSession(graphs.encode);
  prefillSession = graphs.begin && await createSession(graphs.begin);
  decodeSession = await createSession(graphs.step);
  postMessage({ config: { ...config, tokenBytes: null, device } });
}

async function runSession(session, ...inputs) {
  const outputs = await session.run(Object.fromEntries(session.inputNames.map((name, index) => [name, inputs[index]])));
  return session.outputNames.map(name => outputs[name]);
}

function gatherRows({ data, dims }, rows) {
  const rowSize = data.length / dims[0], output = new Float32Array(rowSize * rows.length);
  rows.forEach((row, index) => output.set(data.subarray(row * rowSize, (row + 1) * rowSize), index * rowSize));
  return new ort.Tensor(output, [rows.length, ...dims.slice(1)]);
}

async function encodeImage(file) {
  const pixels = await decodePixels(file, config).catch(() => { throw new Error("This browser cannot read that file as an image."); });
  const { imageSize } = config, values = Float32Array.from(pixels);
  let shape = [1, imageSize, imageSize, 3];
  if (!prefillSession) { // ViT takes normalized, channels-first input
    const [gain, offset] = config.gainAndOffset;
    pixels.forEach((byte, index) => {
      const channel = index % 3;
      values[channel * imageSize * imageSize + Math.floor(index / 3)] = byte * gain[channel] + offset[channel];
    });
    shape = [1, 3, imageSize, imageSize];
  }
  return (await runSession(encoderSession, new ort.Tensor(values, shape)))[0];
}

// Both prefill functions return [logits, decodeStep], the first two arguments of runBeamSearch.
async function prefillEncoderDecoder(imageEmbeds) {
  let [logits, kvCache, , memory] = await runSession(prefillSession, imageEmbeds);
  const decodeStep = async (tokens, parents) => {
    const inputIds = new ort.Tensor(Int32Array.from(tokens), [tokens.length]);
    memory = gatherRows(memory, parents);
    [logits, kvCache] = await runSession(decodeSession, inputIds, memory, gatherRows(kvCache, parents));
    return logits;
  };
  return [logits, decodeStep];
}

async function prefillVitGpt2(imageEmbeds) {
  let kvCache = decodeSession.inputMetadata.slice(2).map(({ shape }) => new ort.Tensor(new Float32Array(), [1, shape[1], 0, shape[3]]));
  const decodeStep = async (tokens, parents) => {
    const inputIds = new ort.Tensor(BigInt64Array.from(tokens, BigInt), [tokens.length, 1]);
    const outputs = await runSession(decodeSession, inputIds, imageEmbeds, ...kvCache.map(tensor => gatherRows(tensor, parents)));
    kvCache = outputs.slice(0, -1);
    return outputs.at(-1);
  };
  return [await decodeStep([config.startTokenId], [0]), decodeStep];
}

let encoderCache; // the last file's embeddings, reused when only the options change

async function generateCaption({ requestId, file, fileId, numBeams, maxTokens }) {
  const startTime = performance.now();
  if (encoderCache?.fileId !== fileId) encoderCache = { fileId, imageEmbeds: await encodeImage(file) };
  const prefill = prefillSession ? prefillEncoderDecoder : prefillVitGpt2;
  const result = await runBeamSearch(...await prefill(encoderCache.imageEmbeds), config, numBeams, maxTokens);
  postMessage({ requestId, ...result, seconds: (performance.now() - startTime) / 1000 });
}

let queue = loadModel().catch(error => postMessage({ error: `The model could not be loaded: ${error.message ?? error}` }));
let latestRequest;
onmessage = ({ data: request }) => {
  latestRequest = request;
  queue = queue
    .then(() => request === latestRequest && generateCaption(request))
    .catch(error => postMessage({ requestId: request.requestId, error: error.message ?? `${error}` }));
};
