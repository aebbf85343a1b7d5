// The key is after the # of the link, which a browser sends to no server.
const authorization = `Bearer ${location.hash.slice(1)}`;
const KEYS = { a: "a", arrowleft: "a", b: "b", arrowright: "b", t: "tie", s: "skip", u: "undo", f: "finish", m: "more" };
const element = (id) => document.getElementById(id);
const answered = [];
let question = null;
let busy = false;

function report(problem) {
  element("problem").textContent = problem;
  element("problem").hidden = !problem;
}

// An answer that is sent twice counts once, so it is sent until the server has it.
async function call(path, body) {
  const options = { headers: { authorization, "content-type": "application/json" } };
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  for (;;) {
    const response = await fetch(path, options).catch(() => null);
    const reply = response?.status < 500 ? await response.json().catch(() => null) : null;
    if (reply && !response.ok) throw new Error(`That did not work: ${reply.detail}.`);
    if (reply) return report(""), reply;
    report("The server is not answering. Trying again…");
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

function written(text) {
  if (typeof text === "string") return text.replace(/^ (?! )/, "");
  const turn = ({ role, content, ...rest }) => {
    const more = Object.keys(rest).length ? JSON.stringify(rest, null, 1) : "";
    return `${role}: ${[content, more].filter(Boolean).join("\n")}`;
  };
  return text.map(turn).join("\n\n");
}

function turnTo(section, title) {
  const changed = element(section).hidden;
  for (const id of ["asking", "finished"]) element(id).hidden = id !== section;
  element("title").textContent = title;
  for (const button of document.querySelectorAll("[data-action=undo]")) button.disabled = !answered.length;
  if (changed) element("title").focus();
  scrollTo(0, 0);
}

async function show(reply) {
  const { answers, predicted, out_of: outOf, enough } = reply.progress;
  const record = outOf >= 3 ? ` · The model foresaw ${predicted} of your last ${outOf} choices` : "";
  element("progress").textContent = `${reply.annotator} · ${answers} answered${record}`;
  question = reply.question;
  if (!question) return finish();
  element("enough").hidden = !enough;
  element("prompt").textContent = written(question.prompt);
  element("a").textContent = written(question.response_a);
  element("b").textContent = written(question.response_b);
  turnTo("asking", "Which is better?");
}

async function finish() {
  const { favourites, cluster, cluster_share: share } = await call("summary");
  element("group").textContent =
    cluster === null ? "" : `You are nearest to group ${cluster}, like ${Math.round(100 * share)}% of people.`;
  element("liked").hidden = !favourites.length;
  const line = (tag, text) => Object.assign(document.createElement(tag), { textContent: written(text), className: "text", dir: "auto" });
  element("favourites").replaceChildren(...favourites.map(({ prompt, response }) => {
    const item = document.createElement("li");
    item.append(line("small", prompt), line("p", response));
    return item;
  }));
  document.querySelector("[data-action=more]").disabled = !question;
  turnTo("finished", "Thank you");
}

async function perform(action) {
  if (action === "finish") return finish();
  if (action === "more") return show(await call("question"));
  if (action === "undo") {
    const reply = await call("undo", { question: answered.at(-1) });
    answered.pop();
    return show(reply);
  }
  const reply = await call("answer", { question: question.id, choice: action });
  answered.push(question.id);
  return show(reply);
}

// A second press while one is on its way would answer a pair that has not been read.
async function act(action) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  await perform(action).catch((error) => report(error.message));
  document.body.ariaBusy = busy = false;
}

addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (button && event.detail < 2) act(button.dataset.action);
});
addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = KEYS[event.key.toLowerCase()];
  if (document.querySelector(`section:not([hidden]) [data-action=${action}]:enabled`)) act(action);
});
addEventListener("hashchange", () => location.reload());
act("more");
