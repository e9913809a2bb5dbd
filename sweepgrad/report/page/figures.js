// Numbers and long names, as they are written on the page.

const grouped = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const counted = (count, noun) => `${grouped.format(count)} ${noun}${count === 1 ? "" : "s"}`;

function figure(value, digits = 4) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(1);
  return size >= 1000 ? grouped.format(value) : String(Number(value.toPrecision(digits)));
}

const signed = (value) => (value > 0 ? "+" : "") + figure(value, 2);

function byteUnit(bytes) {
  return bytes >= 2 ** 30 ? ["GiB", 2 ** 30] : bytes >= 2 ** 20 ? ["MiB", 2 ** 20] : ["KiB", 1024];
}

function memory(bytes) {
  const [unit, scale] = byteUnit(bytes);
  return bytes == null ? "" : `${figure(bytes / scale, 3)} ${unit}`;
}

// For each `format` of a Column in results.py.
const FORMATS = { number: figure, rate: (value) => figure(value, 3), error: (value) => figure(value, 2), bytes: memory };

// A key's values in at most `most` characters. Long ones lose first the words that they all begin and end with.
function distinguished(values, most) {
  if (values.length < 2 || values.every((value) => value.length <= most)) return values.map((value) => shortened(value, most));
  const words = values.map((value) => value.split(/(?=[ /:])/));
  const fewest = words.reduce((least, some) => Math.min(least, some.length), Infinity);
  const shared = (place) => words.every((some) => some.at(place) === words[0].at(place));
  let [head, tail] = [0, 0];
  while (head < fewest - 1 && shared(head)) head++;
  while (head + tail < fewest - 1 && shared(-1 - tail)) tail++;
  return words.map((some) => shortened((head ? "…" : "") + some.slice(head, some.length - tail).join("") + (tail ? "…" : ""), most));
}

// Paths and command lines tend to differ at their ends, so the middle goes.
function shortened(text, most) {
  const head = Math.floor(most / 3);
  return text.length <= most ? text : `${text.slice(0, head)}…${text.slice(head + 1 - most)}`;
}

const isNumber = (text) => text.trim() !== "" && Number.isFinite(Number(text));
