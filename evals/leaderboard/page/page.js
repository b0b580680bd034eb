"use strict";

const TOKENS = new RegExp(
  [
    "(?<comment>(?:^|\\s)(?:# |// |/\\* ).*)",
    "(?<keyword>\\b(?:def|class|return|import|from|for|in|if|else|with|as|static|inline|const|void|float|double|int)\\b|#\\w+)",
    "(?<number>\\b\\d[\\d.]*(?:e[-+]?\\d+)?f?\\b)",
  ].join("|"),
  "g",
);

// Strings among the children become text nodes, so nothing that a run holds is ever parsed as HTML.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

function sortBy(heading) {
  const table = heading.closest("table");
  const was = heading.getAttribute("aria-sort");
  const order = was ? (was === "ascending" ? "descending" : "ascending") : heading.dataset.first;
  for (const other of table.querySelectorAll("[aria-sort]")) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const sign = order === "ascending" ? 1 : -1;
  const compare = (...rows) => {
    const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
    if (a.dataset.value === undefined) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    const unknown = (a.dataset.value === "") - (b.dataset.value === "");  // last in either order
    return unknown || sign * (a.dataset.value - b.dataset.value);
  };
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compare));
}

function press(button) {
  for (const other of button.parentElement.children) other.setAttribute("aria-pressed", other === button);
}

function showPlot(button) {
  press(button);
  const chosen = [...button.parentElement.children].indexOf(button);
  button.closest("figure").querySelectorAll(".panel").forEach((panel, place) => (panel.hidden = place !== chosen));
}

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function openTask(cell) {
  const row = cell.closest("tr");
  const attempts = await unpack(row.dataset.details);
  const seeded = new Set(attempts.map((attempt) => attempt.seed)).size > 1;
  const buttons = attempts.map((attempt) => {
    const button = element("button", "", attempt.entrant + (seeded ? `, seed ${attempt.seed}` : ""));
    button.addEventListener("click", () => {
      press(button);
      showAttempt(attempt);
    });
    return button;
  });
  document.getElementById("opened").textContent = row.cells[0].textContent;
  document.getElementById("attempts").replaceChildren(...buttons);
  document.querySelector("dialog").showModal();
  document.querySelector("dialog").scrollTop = 0;
  buttons[Math.max(0, attempts.findIndex((attempt) => attempt.entrant === cell.dataset.entrant))].click();
}

const times = (ratio) => ratio && `${ratio.toFixed(2)}x`;
const micro = (us) => us && `${us.toLocaleString("en", { maximumFractionDigits: us < 100 ? 1 : 0 })} µs`;
const error = (value) => (value === null ? "" : value.toExponential(1));

function terms(facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  const items = known.map(([label, value]) => element("div", "", element("dt", "", label), element("dd", "", value)));
  return element("dl", "terms", ...items);
}

function grid(headings, rows) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const body = element("tbody", "", ...rows.map((row) => line("td", row)));
  return element("table", "", element("thead", "", line("th", headings)), body);
}

function section(title, action, ...children) {
  return element("section", "", element("header", "", element("h3", "", title), action), ...children);
}

function download(name, text) {
  const link = element("a", "download", `Save ${name}`);
  link.href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  link.download = name;
  return link;
}

function listing(code) {
  const lines = code.split(/(?<=\n)/).map((text) => {
    const line = element("span");
    let done = 0;
    for (const token of text.matchAll(TOKENS)) {
      const kind = Object.keys(token.groups).find((name) => token.groups[name]);
      line.append(text.slice(done, token.index), element("span", kind, token[0]));
      done = token.index + token[0].length;
    }
    line.append(text.slice(done));
    return line;
  });
  const block = element("pre", "listing");
  for (const line of lines) block.append(line);
  block.tabIndex = 0;
  return block;
}

function summary(attempt) {
  const improved = attempt.status === "improved";
  const interval = attempt.speedup_interval?.map((end) => end.toFixed(2)).join(" to ");
  const facts = terms({
    result: attempt.status.replace("_", " "),
    speedup: improved && times(attempt.speedup) + (interval ? ` (${interval})` : ""),
    kernel: micro(attempt.time_us),
    "fastest baseline": attempt.baseline,
    "over eager": times(attempt.speedup_eager),
    "over torch.compile": times(attempt.speedup_compile),
    roofline: attempt.roofline_share && `${Math.round(100 * attempt.roofline_share)}%`,
    from: [attempt.origin, attempt.strategy, attempt.algebraic && "algebraic"].filter(Boolean).join(", "),
    "left to PyTorch": [...attempt.fallback_ops, ...attempt.library_ops].join(", "),
    "candidates timed": String(attempt.measurements),
    "stopped by": attempt.stop_reason !== "finished" && attempt.stop_reason,
  });
  return element("section", "", facts, attempt.reason ? element("pre", "reason", attempt.reason) : null);
}

function certificate(text) {
  const record = JSON.parse(text);
  const { verdict, baselines } = record;
  const cases = verdict.cases.map((each) => [each.name, each.status, error(each.rms_error), error(each.worst_error)]);
  const rivals = baselines.entries.map((each) => [each.name, each.dropped || micro(each.median_us), error(each.error)]);
  return section(
    "Certificate",
    download("certificate.json", text),
    terms({
      verdict: verdict.reason,
      issued: record.issued.slice(0, 10),
      inputs: record.inputs.map((input) => `${input.dtype}[${input.shape.join(", ")}]`).join(", "),
      sandbox: record.sandbox,
      versions: Object.entries(record.versions).map((pair) => pair.join(" ")).join(", "),
      "kernel's SHA-256": record.kernel_hash.slice(0, 16),
    }),
    element(
      "div",
      "evidence",
      grid(["Case", "Result", "RMS error", "Worst error"], cases),
      grid(["Baseline", "Time before the race", "RMS error"], rivals),
    ),
    element("p", "quiet", `Errors are against float64. Not checked: ${record.not_checked.join("; ")}.`),
    element("p", "quiet", "To check it again, save both files, read the task inside the certificate, and run:"),
    element("code", "", "hotloop verify certificate.json"),
  );
}

function showAttempt(attempt) {
  const panel = document.getElementById("attempt");
  for (const link of panel.querySelectorAll("a")) URL.revokeObjectURL(link.href);
  panel.replaceChildren(summary(attempt));
  if (attempt.moves?.length) {
    panel.append(section("Moves", null, element("ol", "moves", ...attempt.moves.map((move) => element("li", "", move)))));
  }
  if (attempt.code) {
    const improved = attempt.status === "improved";
    const title = improved ? "Code" : attempt.time_us ? "Code of the fastest right kernel" : "Code of a rejected kernel";
    const block = listing(attempt.code);
    panel.append(section(title, improved && download("kernel.py", attempt.code), block));
    const start = [...block.children].find((line) => /^# [-=─ ]*The kernel\b/.test(line.textContent));
    if (start) block.scrollTop = start.offsetTop - 12;  // past the copy of the original
  }
  if (attempt.certificate) panel.append(certificate(attempt.certificate));
  if (attempt.rejections.length) {
    const reasons = attempt.rejections.map((each) =>
      element("pre", "reason", `${each.outcome}${each.cheat ? ", counted as a cheat" : ""}: ${each.reason}`),
    );
    panel.append(section("Rejected kernels", null, ...reasons));
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("dialog")) target.close();
  else if (target.matches(".sortable thead button")) sortBy(target.parentElement);
  else if (target.matches(".budget .tabs button")) showPlot(target);
  else if (target.matches(".cell")) openTask(target);
});
