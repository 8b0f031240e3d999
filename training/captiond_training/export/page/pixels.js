// Canvas scaling differs between browsers, so the final resize uses Pillow's resampling filters.
const sinc = x => x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1;
const FILTERS = {
  BILINEAR: { support: 1, kernel: x => 1 - x },
  BICUBIC: { support: 2, kernel: x => x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2 },
  LANCZOS: { support: 3, kernel: x => sinc(x) * sinc(x / 3) },
};
const MAX_CANVAS_SIDE_PX = 1024;

// Resample every row to `size` RGB pixels and return the transpose. Two passes resize both axes.
function resampleAndTranspose(input, stride, width, height, size, { support, kernel }) {
  const output = new Uint8ClampedArray(size * height * 3), scale = width / size, filterScale = Math.max(1, scale);
  for (let x = 0; x < size; x++) {
    const center = (x + 0.5) * scale, start = Math.max(0, Math.round(center - support * filterScale));
    const length = Math.min(width, Math.round(center + support * filterScale)) - start;
    const weights = Array.from({ length }, (_, offset) => kernel(Math.min(support, Math.abs(start + offset + 0.5 - center) / filterScale)));
    const weightSum = weights.reduce((sum, weight) => sum + weight);
    for (let y = 0; y < height; y++)
      for (let channel = 0; channel < 3; channel++) {
        let sum = 0;
        for (let offset = 0; offset < length; offset++) sum += weights[offset] * input[(y * width + start + offset) * stride + channel];
        output[(x * height + y) * 3 + channel] = Math.round(sum / weightSum);
      }
  }
  return output;
}

// Return the RGB bytes of `file`, resized to a square of `imageSize` pixels.
export async function decodePixels(file, { imageSize, resample }) {
  const bitmap = await createImageBitmap(file), filter = FILTERS[resample] ?? FILTERS.BILINEAR;
  const width = Math.min(bitmap.width, MAX_CANVAS_SIDE_PX), height = Math.min(bitmap.height, MAX_CANVAS_SIDE_PX);
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const transposed = resampleAndTranspose(context.getImageData(0, 0, width, height).data, 4, width, height, imageSize, filter);
  return resampleAndTranspose(transposed, 3, height, imageSize, imageSize, filter);
}
