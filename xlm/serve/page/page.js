// Whatever a user or the model has written goes into the page as text nodes, never as markup.

const TYPING_PAUSE = 350; // milliseconds
const HINTS = {
  causal: "Type the start of a text.",
  masked: "Type a text with <mask> in place of a word.",
  translation: "Type a sentence, a tab and its translation, with <mask> in place of a word.",
  classify: "Type a text to label.",
  tag: "Type a text to tag.",
  prompted: "Type the input, or a record as a JSON object.",
  table: "Paste a table as a JSON object, with <mask> for the columns to name.",
};

const byId = (id) => document.getElementById(id);
const input = byId("input");
const output = byId("output");
const source = byId("source");
const target = byId("target");

let model;
let translates = false;
let answerText = "";
let timer;
let pending; // aborts the request that is under way

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function say(isError, ...children) {
  byId("status").replaceChildren(...children);
  byId("status").classList.toggle("error", isError);
}

async function request(path, options) {
  let response;
  try {
    response = await fetch(path, options);
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The server does not answer.");
  }
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({ error: response.statusText }));
    throw new Error(error.charAt(0).toUpperCase() + error.slice(1));
  }
  return response;
}

// Showing an answer

// The server counts code points, and a string's own indices count UTF-16.
function withParts(text, parts) {
  const characters = Array.from(text);
  const nodes = [];
  let position = 0;
  for (const { start, end, render } of parts) {
    nodes.push(characters.slice(position, start).join(""));
    nodes.push(render(characters.slice(start, end).join("")));
    position = end;
  }
  return [...nodes, characters.slice(position).join("")];
}

function translationNodes(row) {
  const doubtful = row.sentences.filter((sentence) => sentence.doubtful);
  const parts = doubtful.map(({ start, end, confidence }) => ({
    start,
    end,
    render: (text) =>
      Object.assign(element("mark", text), { title: `Confidence ${confidence.toFixed(2)}` }),
  }));
  return withParts(row.text, parts);
}

function taggedNodes(row) {
  let labelled = row.spans.map((span) => [span.start_char, span.end_char, span.type]);
  if (!labelled.length) {
    labelled = row.offsets.map(([start, end], index) => [start, end, row.tags[index]]);
  }
  const parts = labelled
    .filter(([, , label]) => label !== "O")
    .map(([start, end, label]) => ({
      start,
      end,
      render: (text) =>
        Object.assign(element("span", text, element("small", label)), { className: "word" }),
    }));
  return withParts(row.sentence, parts);
}

function probabilityTable(entries) {
  const rows = entries.map(([name, probability]) =>
    element("tr", element("td", name), element("td", `${(100 * probability).toFixed(1)}%`)),
  );
  return element("table", ...rows);
}

function answerNodes(row) {
  if (row.sentences) return translationNodes(row);
  if (row.offsets) return taggedNodes(row);
  if (row.probabilities) {
    const entries = Object.entries(row.probabilities).sort((a, b) => b[1] - a[1]);
    return [row.label, probabilityTable(entries.slice(0, 10))];
  }
  const tables = (row.candidates ?? []).map((candidates) =>
    probabilityTable(candidates.map(({ token, probability }) => [token, probability])),
  );
  return [row.text, ...tables];
}

function show(row) {
  answerText = row ? (row.label ?? row.text) : "";
  output.replaceChildren(...(row ? answerNodes(row) : []));
  byId("legend").hidden = !output.querySelector("mark");
  byId("copy").hidden = !answerText;
  byId("copy").textContent = "Copy";
}

async function answer() {
  clearTimeout(timer);
  pending?.abort();
  const own = (pending = new AbortController());
  say(false);
  byId("answer").ariaBusy = "true";
  const fields = { q: input.value };
  if (translates) Object.assign(fields, { source: source.value, target: target.value });
  try {
    if (!input.value.trim()) return show(null);
    const response = await request("api/generate", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(fields),
      signal: own.signal,
    });
    show(await response.json());
  } catch (error) {
    if (error.name === "AbortError") return;
    show(null);
    say(true, error.message);
  } finally {
    if (pending === own) byId("answer").ariaBusy = "false";
  }
}

// Translating

function fill(select, codes) {
  const chosen = select.value;
  const options = [...new Set(codes)].map((code) => new Option(model.names[code], code));
  select.replaceChildren(...options);
  if (codes.includes(chosen)) select.value = chosen;
}

function showDirection() {
  const targets = model.directions.filter(([from]) => from === source.value).map(([, to]) => to);
  fill(target, targets);
  input.lang = source.value;
  output.lang = target.value;
  byId("swap").disabled = !model.directions.some(
    ([from, to]) => from === target.value && to === source.value,
  );
}

function swap() {
  const [from, to] = [source.value, target.value];
  source.value = to;
  showDirection();
  target.value = from;
  showDirection();
  input.value = answerText || input.value;
  answer();
}

async function translateDocument(file) {
  const query = new URLSearchParams({ name: file.name, source: source.value, target: target.value });
  const name = file.name.replace(/(\.[^.]*)?$/, `.${target.value}$1`).replace(/\.pot$/, ".po");
  say(false, `Translating ${file.name}…`);
  try {
    const response = await request(`api/document?${query}`, { method: "POST", body: file });
    const href = URL.createObjectURL(await response.blob());
    const link = Object.assign(element("a", name), { href, download: name });
    say(false, "Translated: ", link);
    link.click();
  } catch (error) {
    say(true, error.message);
  }
}

function setUpTranslator() {
  const names = Object.values(model.names);
  document.title = names.length === 2 ? names.join(" – ") : "Translator";
  input.placeholder = "Type or paste a text, or drop a document here.";
  byId("languages").hidden = byId("choose").hidden = false;
  fill(source, model.directions.map(([from]) => from));
  showDirection();

  source.onchange = target.onchange = () => {
    showDirection();
    answer();
  };
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(answer, TYPING_PAUSE);
  };
  byId("swap").onclick = swap;
  byId("choose").onclick = () => byId("file").click();
  byId("file").onchange = ({ target: field }) => {
    if (field.files.length) translateDocument(field.files[0]);
    field.value = "";
  };
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    document.body.classList.remove("dragging");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    translateDocument(event.dataTransfer.files[0]);
  };
}

function setUpOtherModel() {
  document.title = "Try the model";
  input.placeholder = model.tasks.map((task) => HINTS[task] ?? "Type a prompt.").join(" ");
  byId("run").hidden = false;
  byId("run").onclick = answer;
}

async function copy() {
  // Without HTTPS, a browser on another machine has no clipboard to write to.
  if (!navigator.clipboard) return getSelection().selectAllChildren(output);
  await navigator.clipboard.writeText(answerText);
  byId("copy").textContent = "Copied";
}

try {
  model = await (await request("api/model")).json();
  translates = model.directions.length > 0;
  if (translates) setUpTranslator();
  else setUpOtherModel();
  byId("title").textContent = document.title;
  byId("copy").onclick = copy;
  input.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) answer();
  };
  if (translates) answer(); // Something may have been typed meanwhile.
} catch (error) {
  say(true, error.message);
}
