// Corpus text enters the document only as text nodes, never as markup.
const ROW_HEIGHT = 50; // pixels, equal to the height of .row in page.css
const OVERSCAN_ROWS = 4;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "text", "title"]);

const mainPanel = document.querySelector("main");
const queryInput = document.querySelector("#query");
const sortSelect = document.querySelector("#sort");
const matchCountLabel = document.querySelector("#matches");
const listViewport = document.querySelector("#list");
const listContent = document.querySelector("#rows");

function createElement(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat());
  return element;
}

function createCard(title, hint, ...body) {
  const heading = createElement("h3", {}, title, createElement("small", {}, hint));
  return createElement("section", { class: "card" }, heading, ...body);
}

function createTitle(title, note, ...controls) {
  return createElement("div", { class: "title" },
    createElement("h2", {}, title), createElement("p", { class: "note" }, note), ...controls);
}

const formatNumber = (value, digitCount = 3) => value.toLocaleString("en", { maximumSignificantDigits: digitCount });
const formatCompact = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3, notation: "compact" });
const formatInteger = (value) => value.toLocaleString("en");
const formatPercent = (fraction, digitCount = 2) => formatNumber(100 * fraction, digitCount) + "%";

// ---- Data. Each file is a script that passes a base64-encoded, gzipped safetensors file to `receiveData`.

const TYPED_ARRAYS = { U8: Uint8Array, I32: Int32Array, I64: BigInt64Array, F32: Float32Array, F64: Float64Array };
const filePromises = new Map();
const fileResolvers = new Map();
window.receiveData = (name, payload) => fileResolvers.get(name)(payload);

// Resolves to `readArray(name, row)`, which returns one row of an array, or all of it if `row` is omitted.
function loadDataFile(name) {
  if (!filePromises.has(name)) {
    const url = `${manifest.dataDirectory}/${name}.js`;
    const payloadPromise = new Promise((resolve, reject) => {
      fileResolvers.set(name, resolve);
      const script = createElement("script", { src: url });
      // A truncated script loads, but does not call `receiveData`. Rejecting a resolved promise has no effect.
      script.onload = script.onerror = () => {
        script.remove();
        reject(new Error(
          `${url} is missing or damaged. Copy the page's whole directory, or write it again with: sae features RUN`));
      };
      document.head.append(script);
    });
    payloadPromise.catch(() => filePromises.delete(name));
    filePromises.set(name, payloadPromise.then(decodePayload));
  }
  return filePromises.get(name);
}

async function decodePayload(payload) {
  const binaryString = atob(payload);
  const bytes = new Uint8Array(binaryString.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binaryString.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const buffer = await new Response(stream).arrayBuffer();
  const dataOffset = 8 + new DataView(buffer).getUint32(0, true);
  const header = parseJson(buffer.slice(8, dataOffset));
  const arrays = {};
  for (const [name, { dtype, shape, data_offsets: [start, end] }] of Object.entries(header)) {
    const values = new TYPED_ARRAYS[dtype](buffer.slice(dataOffset + start, dataOffset + end));
    const rowSize = values.length / shape[0];
    arrays[name] = { values: dtype === "I64" ? Float64Array.from(values, Number) : values, rowSize };
  }
  return (name, row) => {
    const { values, rowSize } = arrays[name];
    return row === undefined ? values : values.subarray(row * rowSize, (row + 1) * rowSize);
  };
}

const parseJson = (bytes) => JSON.parse(new TextDecoder().decode(bytes));
const textsPromise = loadDataFile("texts").then((readArray) => parseJson(readArray("texts")));

// ---- Charts

function computeTicks(min, max, maxIntervalCount = 4) {
  const minStep = (max - min || 1) / maxIntervalCount;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep);
  const ticks = [];
  for (let i = Math.ceil(min / step); i * step <= max && ticks.length <= maxIntervalCount; i++) {
    ticks.push(i * step + 0); // adding 0 converts -0 to 0
  }
  return ticks;
}

// `renderMarks(scaleX, scaleY)` returns the SVG elements of the data.
function renderChart([minX, maxX], [minY, maxY], renderMarks, { width = 280, height = 120, formatX = formatCompact } = {}) {
  const scaleX = (value) => 36 + ((value - minX) / (maxX - minX || 1)) * (width - 42);
  const scaleY = (value) => height - 18 - ((value - minY) / (maxY - minY || 1)) * (height - 24);
  const yAxis = computeTicks(minY, maxY).flatMap((value) => [
    createElement("line", { x1: 36, x2: width, y1: scaleY(value), y2: scaleY(value) }),
    createElement("text", { x: 31, y: scaleY(value) + 3, "text-anchor": "end" }, formatCompact(value)),
  ]);
  const xAxis = computeTicks(minX, maxX, width > 500 ? 9 : 4).map((value) =>
    createElement("text", { x: scaleX(value), y: height - 3, "text-anchor": "middle" }, formatX(value)));
  const attributes = { viewBox: `0 0 ${width} ${height}`, role: "img" };
  return createElement("svg", attributes, yAxis, xAxis, renderMarks(scaleX, scaleY));
}

function renderHistogram(counts, edges, options = {}) {
  const formatX = options.formatX ?? formatCompact;
  const renderBars = (scaleX, scaleY) => counts.map((count, i) => {
    const height = count && Math.max(1.5, scaleY(0) - scaleY(count)); // a bin with a low count stays visible
    const width = 0.88 * (scaleX(edges[i + 1]) - scaleX(edges[i]));
    const tooltip = `${formatInteger(count)} from ${formatX(edges[i])} to ${formatX(edges[i + 1])}`;
    const attributes = { x: scaleX(edges[i]), y: scaleY(0) - height, width, height };
    return createElement("rect", attributes, createElement("title", {}, tooltip));
  });
  return renderChart([edges[0], edges.at(-1)], [0, Math.max(...counts)], renderBars, options);
}

function renderTrainingCurve(title, metric, targetMetric) {
  const points = manifest.trainingLog.filter((point) => Number.isFinite(point[metric]));
  if (points.length < 2) return [];
  // The first 5% of the points are outliers that would dominate the y range.
  const rangePoints = points.slice(Math.floor(points.length / 20));
  const values = rangePoints.flatMap((point) => [point[metric], point[targetMetric] ?? point[metric]]);
  const min = Math.min(...values);
  const max = Math.max(...values);
  const series = [targetMetric, metric].filter((name) => points[0][name] != null);
  const renderLines = (scaleX, scaleY) => series.map((name) => {
    const visiblePoints = points.filter((point) => point[name] >= min && point[name] <= max);
    const coordinates = visiblePoints.map((point) => [scaleX(point.tokens), scaleY(point[name])]);
    return createElement("path", { d: "M" + coordinates.join("L"), class: name === metric ? null : "target" });
  });
  const lastPoint = points.at(-1);
  return createCard(title, formatNumber(lastPoint[metric]), renderChart([0, lastPoint.tokens], [min, max], renderLines));
}

// ---- The overview

const TRAINING_CURVES = [
  ["L0", "l0", "l0_target"],
  ["Explained variance", "explained_variance"],
  ["Dead fraction", "dead_fraction"],
  ["Loss", "loss"],
  ["Squared error", "mse"],
  ["Penalty", "penalty"],
  ["L1 coefficient", "l1"],
  ["Learning rate", "learning_rate"],
  ["Tokens per second", "tokens_per_second"],
];
const formatInterval = (low, high) => `95% interval ${formatNumber(low)} to ${formatNumber(high)}`;
// Each entry has a label, a metric's name, its format, and optionally a function of all metrics that gives a note.
const EVALUATION_METRICS = [
  ["L0", "l0", formatNumber],
  ["explained variance", "explained_variance", formatPercent, (metrics) => metrics.outlier_fraction > 0 &&
    `${formatPercent(metrics.explained_variance_all, 3)} with the ${formatPercent(metrics.outlier_fraction)} outlier tokens`],
  // Only an earlier release's evaluation lacks `explained_variance`, whose card otherwise has this figure as its note.
  ["explained variance, with outlier tokens", "explained_variance_all", formatPercent],
  ["explained variance, without dominant directions", "explained_variance_nondominant", formatPercent],
  ["dead", "dead_fraction", formatPercent, (metrics) => `never fired in ${formatInteger(metrics.tokens)} tokens`],
  ["added cross-entropy", "delta_ce", formatNumber, (metrics) => metrics.delta_ce_low != null &&
    `${formatInterval(metrics.delta_ce_low, metrics.delta_ce_high)}, median ${formatNumber(metrics.delta_ce_median)}`],
  ["cross-entropy recovered", "ce_recovered", formatPercent],
];

function renderMetricCard(metrics, label, name, formatValue, formatNote) {
  if (metrics[name] == null) return [];
  if (name === "explained_variance_all" && metrics.explained_variance != null) return [];
  const note = formatNote?.(metrics);
  return createElement("div", { class: "card" },
    createElement("small", {}, label), createElement("b", {}, formatValue(metrics[name], 3)),
    note ? createElement("small", {}, note) : []);
}

function renderEvaluation(title, metrics) {
  const cards = EVALUATION_METRICS.flatMap((metric) => renderMetricCard(metrics, ...metric));
  const note = metrics.tokens
    ? `${formatInteger(metrics.tokens)} tokens${metrics.held_out ? "" : ", which training may have seen"}`
    : "these weights are not measured yet: run sae eval, then sae features";
  return [createTitle(title, note), createElement("div", { class: "grid metrics" }, cards)];
}

function renderOverview() {
  const { metrics, otherEvaluation, density, liveCount, width, tokenCount, dictionaryFingerprint } = manifest;
  const indexNote = `${formatInteger(liveCount)} of ${formatInteger(width)} features fired in ` +
    `${formatInteger(tokenCount)} tokens; weights ${dictionaryFingerprint}`;
  const densityHistogram = renderHistogram(density.counts, density.edges, {
    width: Math.min(1000, mainPanel.clientWidth - 80),
    height: 170,
    formatX: (logDensity) => formatPercent(10 ** logDensity),
  });
  const curves = TRAINING_CURVES.flatMap((curve) => renderTrainingCurve(...curve));
  return [
    renderEvaluation(metrics.held_out ? "Held-out evaluation" : "Evaluation", metrics),
    otherEvaluation ? renderEvaluation(`Evaluation on ${otherEvaluation.dataName}`, otherEvaluation.metrics) : [],
    createTitle("Index", indexNote),
    createCard("Density", "live features, by the fraction of tokens that they fire on", densityHistogram),
    curves.length ? [createTitle("Training", "by tokens trained on"), createElement("div", { class: "grid" }, curves)] : [],
  ];
}

// ---- The feature view. `readRow(name)` returns the feature's row of an array.

function readPairs(readRow, name) {
  const values = readRow(`${name}_values`);
  return readRow(name).map((id, i) => [id, values[i]]).filter(([id]) => id >= 0);
}

function formatMarks(readRow) {
  return "[outlier] ".repeat(readRow("is_outlier")[0]) + "[position 1] ".repeat(readRow("is_positional")[0]);
}

function renderTokenBars(readRow, texts, name, colour) {
  const pairs = readPairs(readRow, name);
  return pairs.map(([textId, value]) => {
    const style = `--bar-colour: var(--${colour}); --percentage: ${(100 * value) / pairs[0][1]}%`;
    return createElement("div", { class: "bar", title: texts[textId], style },
      createElement("span", {}, texts[textId].replace(/^ /, "·")), createElement("small", {}, value.toPrecision(3)));
  });
}

function renderExamples(readRow, texts, name) {
  const textIds = readRow(name);
  const values = readRow(`${name}_values`);
  const quantiles = readRow(`${name}_quantiles`);
  const [maxActivation] = readRow("max_activations");
  const windowSize = textIds.length / quantiles.length;
  return quantiles.flatMap((quantile, slot) => {
    const windowStart = slot * windowSize;
    const focus = windowStart + manifest.focusIndex;
    if (textIds[focus] < 0) return [];
    const renderTokens = (start, end) => textIds.slice(start, end).flatMap((textId, i) => {
      const value = values[start + i];
      if (!(value > 0)) return texts[textId] ?? "";
      const [, leadingSpace, word] = texts[textId].match(/^( (?=\S))?(.*)/);
      const style = `--percentage: ${12 + (78 * value) / maxActivation}%`;
      const attributes = { title: formatNumber(value), style, class: start + i === focus ? "focus" : null };
      return [leadingSpace ?? "", createElement("mark", attributes, word)];
    });
    const label = values[focus].toPrecision(3) + (name === "top" ? "" : `  q ${quantile.toFixed(2)}`);
    return createElement("div", { class: "example" },
      createElement("small", {}, label),
      createElement("div", { class: "prefix" }, createElement("span", {}, renderTokens(windowStart, focus))),
      createElement("div", { class: "suffix" }, renderTokens(focus, windowStart + windowSize)));
  });
}

function renderActivationHistogram(readRow) {
  const allCounts = readRow("histogram");
  const counts = allCounts.slice(0, allCounts.findLastIndex(Boolean) + 1);
  const [binWidth] = readRow("bin_widths");
  const edges = Array.from({ length: counts.length + 1 }, (_, i) => i * binWidth);
  return renderHistogram(counts, edges, { height: 74 });
}

function renderNeighbours(readRow) {
  return readPairs(readRow, "neighbours").map(([id, cosine]) => {
    const label = createElement("span", {});
    listPromise.then(() => label.append(formatTopTokens(id)), () => {});
    return createElement("a", { class: "neighbour", href: `#${id}` },
      createElement("b", {}, id), label, createElement("small", {}, cosine.toFixed(2)));
  });
}

function createStepLink(offset, title, text) {
  return createElement("a", { href: "#", title, "aria-label": title, "data-step": offset }, text);
}

async function renderFeature(id) {
  const { width, tokenCount, featuresPerShard } = manifest;
  if (!(id < width)) throw new Error(`There is no feature ${id}: this run has features 0 to ${width - 1}.`);
  const shardName = String(Math.floor(id / featuresPerShard));
  const [texts, readShardArray] = await Promise.all([textsPromise, loadDataFile(shardName)]);
  const readRow = (name) => Array.from(readShardArray(name, id % featuresPerShard));
  const [count] = readRow("counts");
  const [maxActivation] = readRow("max_activations");
  const note = count
    ? `fires on ${formatPercent(count / tokenCount)} of tokens (${formatInteger(count)}), up to ${formatNumber(maxActivation)}`
    : `never fired in the ${formatInteger(tokenCount)} tokens indexed`;
  const marks = [["is_outlier", "on outlier tokens"], ["is_positional", "at position 1"]]
    .filter(([name]) => readRow(name)[0]).map(([, description]) => description);
  const logitCards = [
    createCard("Promotes", "logit", renderTokenBars(readRow, texts, "promoted", "positive")),
    createCard("Suppresses", "logit", renderTokenBars(readRow, texts, "suppressed", "negative")),
  ];
  const navigation = createElement("nav", {},
    createStepLink(-1, "Previous (k or ←)", "←"), createStepLink(1, "Next (j or →)", "→"));
  const samples = renderExamples(readRow, texts, "sample");
  const sampleCard = createCard("Random examples", "a uniform sample of its firings, with their quantiles", samples);
  return [
    createTitle(`Feature ${id}`, marks.length ? `${note}, mostly ${marks.join(" and ")}` : note, navigation),
    createElement("div", { class: "summary" },
      createCard("Top tokens", "activation", renderTokenBars(readRow, texts, "tokens", "accent")),
      readRow("promoted")[0] < 0 ? [] : logitCards,
      createElement("div", { class: "stack" },
        createCard("Activations", "", count ? renderActivationHistogram(readRow) : "none"),
        createCard("Nearest features", "cosine", renderNeighbours(readRow)))),
    count ? createCard("Top examples", "one from each passage", renderExamples(readRow, texts, "top")) : [],
    samples.length ? createElement("div", { class: "sample" }, sampleCard) : [],
  ];
}

// ---- The feature list. It is virtualized: only the rows in the viewport exist.

let readListArray;
let tokenTexts;
let normalizedTexts;
let listedIds = [];
let selectedId = manifest.initialId;

const listPromise = textsPromise.then(async (texts) => {
  readListArray = await loadDataFile("list");
  tokenTexts = texts;
  normalizedTexts = texts.map((text) => text.trim().toLowerCase());
  updateList();
});
listPromise.catch((error) => matchCountLabel.replaceChildren(error.message));

function formatTopTokens(id) {
  const textIds = Array.from(readListArray("tokens", id)).filter((textId) => textId >= 0);
  const keys = textIds.map((textId) => normalizedTexts[textId]);
  const distinctIds = textIds.filter((_, i) => keys.indexOf(keys[i]) === i);
  return distinctIds.map((textId) => tokenTexts[textId].trim() || "␣").join("  ") || "never fired";
}

function scoreTextMatch(text, word) {
  if (text === word) return 1;
  const isStem = text.length > Math.max(3, word.length - 3) && word.startsWith(text);
  return text.includes(word) || isStem ? 0.2 : 0;
}

// An exact match outweighs a partial one, a higher-ranked token a lower-ranked one, and a top token a promoted one.
// Each word's scores are divided by its number of matching features, so that rare words dominate.
function scoreFeatures(query) {
  const scores = new Float32Array(manifest.width);
  for (const word of query.split(/\s+/)) {
    const textScores = normalizedTexts.map((text) => scoreTextMatch(text, word));
    const wordScores = new Float32Array(manifest.width);
    for (const [name, weight] of [["tokens", 1], ["promoted", 0.3]]) {
      const textIds = readListArray(name);
      const rowSize = textIds.length / manifest.width;
      textIds.forEach((textId, i) => {
        if (textId >= 0) wordScores[Math.floor(i / rowSize)] += (weight * textScores[textId]) / (2 + (i % rowSize));
      });
    }
    const matchCount = wordScores.filter(Boolean).length;
    wordScores.forEach((score, id) => {
      if (score) scores[id] += score / matchCount;
    });
  }
  if (/^#?\d+$/.test(query)) scores[Number(query.replace("#", ""))] = 1e9;
  return scores;
}

function updateList() {
  if (!readListArray) return;
  const query = queryInput.value.trim().toLowerCase();
  const scores = query && scoreFeatures(query);
  const counts = readListArray("counts");
  const maxActivations = readListArray("max_activations");
  const getSortKey = {
    suggested: (id) => (scores ? -scores[id] : 0),
    id: (id) => id,
    dense: (id) => -counts[id],
    rare: (id) => counts[id] || Number.MAX_VALUE,
    strong: (id) => -maxActivations[id],
  }[sortSelect.value];
  listedIds = Array.from(readListArray("suggested")).filter((id) => !scores || scores[id] > 0);
  listedIds.sort((a, b) => getSortKey(a) - getSortKey(b));
  matchCountLabel.textContent = `${formatInteger(listedIds.length)} feature${listedIds.length === 1 ? "" : "s"}`;
  listContent.style.height = `${listedIds.length * ROW_HEIGHT}px`;
  listViewport.scrollTop = 0;
  if (query) renderVisibleRows();
  else scrollToSelection();
}

function renderRow(id, rowIndex) {
  const density = readListArray("counts")[id] / manifest.tokenCount;
  const attributes = {
    class: "row",
    href: `#${id}`,
    style: `top: ${rowIndex * ROW_HEIGHT}px`,
    "aria-current": id === selectedId ? "true" : null,
  };
  return createElement("a", attributes,
    createElement("small", {}, createElement("span", {}, id), createElement("span", {}, formatPercent(density))),
    createElement("div", {}, formatMarks((name) => readListArray(name, id)) + formatTopTokens(id)));
}

function renderVisibleRows() {
  const start = Math.max(0, Math.floor(listViewport.scrollTop / ROW_HEIGHT) - OVERSCAN_ROWS);
  const end = start + Math.ceil(innerHeight / ROW_HEIGHT) + 2 * OVERSCAN_ROWS;
  listContent.replaceChildren(...listedIds.slice(start, end).map((id, i) => renderRow(id, start + i)));
}

function scrollToSelection() {
  const rowTop = listedIds.indexOf(selectedId) * ROW_HEIGHT;
  if (rowTop >= 0) {
    const minScrollTop = rowTop + ROW_HEIGHT - listViewport.clientHeight;
    listViewport.scrollTop = Math.max(Math.min(listViewport.scrollTop, rowTop), minScrollTop);
  }
  renderVisibleRows();
}

// ---- Navigation. The URL fragment holds the state, so every view has a link.

async function renderRoute() {
  const hash = location.hash;
  const view = ["#overview", "#list"].includes(hash) ? hash.slice(1) : "feature";
  selectedId = Number(hash.match(/\d+$/)?.[0] ?? selectedId);
  document.body.dataset.view = view;
  scrollToSelection();
  const content = view === "overview"
    ? renderOverview()
    : await renderFeature(selectedId).catch((error) => [createElement("p", {}, error.message)]);
  if (hash !== location.hash) return; // superseded by a later navigation
  document.title = `${view === "overview" ? "Overview" : `Feature ${selectedId}`} · ${manifest.runName}`;
  mainPanel.replaceChildren(...content.flat());
  mainPanel.scrollTop = 0;
  if (!document.activeElement.matches("input, select")) mainPanel.focus(); // so that the keyboard scrolls it
}

function moveSelection(offset) {
  const nextId = listedIds[Math.max(0, listedIds.indexOf(selectedId) + offset)];
  if (nextId === undefined) return;
  selectedId = nextId;
  location.hash = nextId;
}

function focusSearch() {
  if (!queryInput.offsetParent) { // a narrow screen hides the list
    document.body.dataset.view = "list";
    location.hash = "list";
  }
  queryInput.select();
  queryInput.focus();
}

function openFirstMatch() {
  if (!listedIds.length) return;
  location.hash = listedIds[0];
  mainPanel.focus();
}

function toggleTheme() {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

const SEARCH_KEY_BINDINGS = {
  Escape: () => mainPanel.focus(),
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
  Enter: openFirstMatch,
};
const PAGE_KEY_BINDINGS = {
  j: () => moveSelection(1),
  ArrowRight: () => moveSelection(1),
  k: () => moveSelection(-1),
  ArrowLeft: () => moveSelection(-1),
  "/": focusSearch,
  o: () => (location.hash = "overview"),
};

function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target === sortSelect) return;
  const action = (event.target === queryInput ? SEARCH_KEY_BINDINGS : PAGE_KEY_BINDINGS)[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

function handleStepClick(event) {
  const offset = event.target.dataset.step;
  if (!offset) return;
  event.preventDefault();
  moveSelection(Number(offset));
}

addEventListener("hashchange", renderRoute);
addEventListener("resize", renderVisibleRows);
addEventListener("keydown", handleKeyDown);
listViewport.onscroll = renderVisibleRows;
queryInput.oninput = updateList;
sortSelect.onchange = updateList;
mainPanel.onclick = handleStepClick;
document.querySelector("#theme").onclick = toggleTheme;
renderRoute();
