// What the pages do besides being HTML: they follow the server, show a log as it grows, and check a
// form as it is typed. Every form works without this.

const RETRY_AFTER_MS = 2000;
/** The server says something at least every 15 seconds. */
const SILENCE_MS = 40000;
const CHECK_AFTER_MS = 400;
const MOST_LOG_CHARACTERS = 500000;
// eslint-disable-next-line no-control-regex
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const clockFormat = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});

/**
 * Puts times in the browser's zone, and tells forms which that is.
 * @param {ParentNode} root
 */
function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    time.title = moment.toLocaleString(undefined, { timeZoneName: "short" });
    if (time.classList.contains("clock")) time.textContent = clockFormat.format(moment);
  }
  for (const input of root.querySelectorAll("input[name=zone]")) {
    input.setAttribute("value", clockFormat.resolvedOptions().timeZone);
  }
}

/**
 * A row is about what its first link leads to.
 * @param {Element} element
 * @returns {string}
 */
function identityOf(element) {
  const link = element.nodeName === "TR" && element.querySelector("a");
  return (link && link.getAttribute("href")) || element.id;
}

/**
 * Nodes with the same key stand for the same thing.
 * @param {Node} node
 * @returns {string}
 */
function keyOf(node) {
  return node instanceof Element ? `${node.nodeName} ${identityOf(node)} ${node.getAttribute("data-feed")}` : node.nodeName;
}

/**
 * Changes only what differs, so that focus, scrolling and what has been typed all stay.
 * @param {Node} old
 * @param {Node} fresh
 */
function morphChildren(old, fresh) {
  let here = old.firstChild;
  for (const wanted of Array.from(fresh.childNodes)) {
    const mayBeLater = wanted instanceof Element && identityOf(wanted) !== "";
    let match = here;
    while (match && keyOf(match) !== keyOf(wanted)) match = mayBeLater ? match.nextSibling : null;
    if (!match) {
      old.insertBefore(wanted, here);
      continue;
    }
    while (match.previousSibling && here !== match) {
      const gone = match.previousSibling;
      if (gone === here) here = match;
      gone.remove();
    }
    here = match.nextSibling;
    morph(match, wanted);
  }
  while (here) {
    const gone = here;
    here = here.nextSibling;
    gone.remove();
  }
}

/**
 * @param {Node} old
 * @param {Node} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-feed")) return;
  for (const { name } of Array.from(old.attributes)) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of Array.from(fresh.attributes)) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

/** @param {ParentNode} fresh */
function showInMain(fresh) {
  localise(fresh);
  morphChildren(main, fresh);
  followLog();
}

/**
 * @param {string} text Empty when all is well.
 * @param {string} [linkText] Of a link to this same page.
 */
function sayOfConnection(text, linkText) {
  const banner = /** @type {HTMLElement} */ (document.getElementById("connection"));
  if (banner.dataset.text === text) return;
  const line = document.createElement("p");
  line.append(text, " ");
  if (linkText) line.append(Object.assign(document.createElement("a"), { href: location.href.split("#")[0], text: linkText }));
  banner.replaceChildren(line);
  banner.dataset.text = text;
  banner.hidden = text === "";
}

/**
 * Server-sent events, for as long as the tab is seen: a browser has only six connections to a host.
 * @param {() => string} url Asked for at each connection.
 * @param {Record<string, (text: string, id: string) => void>} handlers
 * @param {() => void} onBreak
 * @returns {() => void} It ends the subscription.
 */
function subscribe(url, handlers, onBreak) {
  /** @type {EventSource | undefined} */
  let source;
  let timer = 0;
  const close = () => {
    clearTimeout(timer);
    if (source) source.close();
  };
  const retry = () => {
    close();
    timer = setTimeout(open, RETRY_AFTER_MS);
    onBreak();
  };
  const open = () => {
    close();
    if (document.hidden) return;
    source = new EventSource(url());
    source.onerror = retry;
    timer = setTimeout(retry, SILENCE_MS);
    for (const [kind, handle] of Object.entries(handlers)) {
      source.addEventListener(kind, (event) => {
        clearTimeout(timer);
        timer = setTimeout(retry, SILENCE_MS);
        handle(JSON.parse(event.data), event.lastEventId);
      });
    }
  };
  document.addEventListener("visibilitychange", open);
  open();
  return () => {
    document.removeEventListener("visibilitychange", open);
    close();
  };
}

function followPage() {
  let trouble = "";
  let heardAt = new Date();
  const heard = () => {
    [trouble, heardAt] = ["", new Date()];
    sayOfConnection("");
  };
  const end = subscribe(
    () => location.pathname + location.search,
    {
      page: (text) => {
        const template = document.createElement("template");
        template.innerHTML = text;
        showInMain(template.content);
        heard();
      },
      same: heard,
      trouble: (text) => { trouble = text; },
      "logged-out": () => {
        end();
        sayOfConnection("Your session has ended, so this page no longer changes.", "Log in again");
      },
    },
    () => {
      // Leaving the page breaks the stream too.
      if (isLeaving) return;
      const advice = "It tries again by itself. If that fails for long, run remuda status.";
      sayOfConnection(`Disconnected: this is how things stood at ${clockFormat.format(heardAt)}. ${trouble} ${advice}`);
    },
  );
}

/**
 * As a terminal would show it: a carriage return starts its line afresh.
 * @param {string} text
 * @returns {string}
 */
function settle(text) {
  const lines = text.replace(TERMINAL_CODES, "").replace(/\r+\n/g, "\n").split("\n");
  return lines.map((line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1)).join("\n");
}

/** @type {{ holder: Element | null, end: () => void }} */
const log = { holder: null, end: () => {} };

function followLog() {
  const holder = main.querySelector("[data-feed]");
  if (holder === log.holder) return;
  log.end();
  log.holder = holder;
  if (!holder) return;
  const [pane, status] = Array.from(holder.children);
  const lastLine = pane.appendChild(document.createTextNode(""));
  let [offset, length] = ["", 0];
  /** @param {string} text */
  const add = (text) => {
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
    const all = settle(lastLine.data + text);
    const cut = all.length > MOST_LOG_CHARACTERS ? all.length : all.lastIndexOf("\n") + 1;
    if (cut > 0) lastLine.before(all.slice(0, cut));
    lastLine.data = all.slice(cut);
    for (length += cut; length > MOST_LOG_CHARACTERS && pane.childNodes.length > 2; ) {
      const oldest = /** @type {Text} */ (pane.firstChild);
      length -= oldest.length;
      oldest.remove();
    }
    if (isAtEnd) pane.scrollTop = pane.scrollHeight;
  };
  const isEmpty = () => length + lastLine.length === 0;
  let trouble = "";
  log.end = subscribe(
    () => `${holder.getAttribute("data-feed")}&offset=${offset}`,
    {
      text: (text, id) => {
        if (text) add(text);
        [offset, trouble] = [id, ""];
        status.textContent = isEmpty() ? "It has written nothing yet." : "Following. New lines appear by themselves.";
      },
      trouble: (text) => { trouble = text; },
      end: (text) => {
        log.end();
        status.textContent = text || (isEmpty() ? "It wrote nothing." : "The log ends here.");
      },
    },
    () => { status.textContent = `${trouble || "The log has broken off."} Trying again.`; },
  );
}

/**
 * Whether the server has taken a request about a form. If not, the page says why.
 * @param {Response} response
 * @param {boolean} isTaken
 * @returns {boolean}
 */
function hearAbout(response, isTaken) {
  if (isTaken) sayOfConnection("");
  else if (response.status === 401) sayOfConnection("Your session has ended. Log in again in another tab, and what you typed here stays.");
  else sayOfConnection("The cluster cannot look at this just now. What you typed stays; try again in a moment.");
  return isTaken;
}

/** @param {unknown} error */
function sayDisconnected(error) {
  sayOfConnection(`Disconnected (${error}). What you typed stays; try again in a moment.`);
}

/**
 * Sends a form that is much work to fill in only once the server is known to be there, and to know the visitor.
 * @param {HTMLFormElement} form
 */
function sendWithCare(form) {
  let isCleared = false;
  form.addEventListener("submit", async (event) => {
    if (isCleared || event.defaultPrevented) return;
    event.preventDefault();
    try {
      const response = await fetch(form.action, { method: "HEAD" });
      isCleared = hearAbout(response, response.ok);
      if (isCleared) form.requestSubmit(event.submitter);
      isCleared = false;
    } catch (error) {
      sayDisconnected(error);
    }
  });
}

/**
 * With the caret on the line that its message names.
 * @param {Element | null} field
 */
function goToFault(field) {
  if (field instanceof HTMLElement) field.focus();
  if (!(field instanceof HTMLTextAreaElement && field.nextElementSibling)) return;
  const [, number] = /[Ll]ine (\d+)/.exec(field.nextElementSibling.textContent || "") || [];
  const [lines, before] = [field.value.split("\n"), Number(number) - 1];
  if (!(before < lines.length)) return;
  const start = lines.slice(0, before).reduce((sum, line) => sum + line.length + 1, 0);
  field.setSelectionRange(start, start + lines[before].length);
  field.scrollTop = (field.scrollHeight * before) / lines.length - field.clientHeight / 2;
}

/** @param {HTMLFormElement} form */
function checkAsTyped(form) {
  let timer = 0;
  let latest = new AbortController();
  const check = async () => {
    const body = new URLSearchParams(Array.from(new FormData(form), ([name, value]) => [name, String(value)]));
    const { signal } = latest;
    try {
      const response = await fetch(form.action, { method: "POST", body, signal });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.querySelector("main");
      if (signal.aborted) return;
      if (hearAbout(response, page.querySelector("[data-checked]") !== null) && fresh) showInMain(fresh);
    } catch (error) {
      if (!signal.aborted) sayDisconnected(error);
    }
  };
  const cancel = () => {
    clearTimeout(timer);
    latest.abort();
    latest = new AbortController();
  };
  const checkSoon = () => {
    cancel();
    timer = setTimeout(check, CHECK_AFTER_MS);
  };
  form.addEventListener("input", checkSoon);
  form.addEventListener("submit", (event) => {
    cancel();
    if (!(event.submitter instanceof HTMLButtonElement && event.submitter.value === "check")) return;
    event.preventDefault();
    check();
  });
  // The browser puts back what was typed.
  const [arrival] = performance.getEntriesByType("navigation");
  if (arrival instanceof PerformanceNavigationTiming && arrival.type === "back_forward") checkSoon();
}

let isLeaving = false;
addEventListener("beforeunload", () => {
  isLeaving = true;
  // A download leaves the page where it is.
  setTimeout(() => { isLeaving = false; }, RETRY_AFTER_MS);
});

document.addEventListener("submit", (event) => {
  if (event.defaultPrevented) return;
  const form = /** @type {HTMLFormElement} */ (event.target);
  const question = event.submitter && event.submitter.dataset.confirm;
  if (form.hasAttribute("aria-busy") || (question && !confirm(question))) {
    event.preventDefault();
  } else if (form.method === "post") {
    // A double click must not retry a job twice.
    form.setAttribute("aria-busy", "true");
    setTimeout(() => form.removeAttribute("aria-busy"), RETRY_AFTER_MS);
  }
});

localise(document);
followLog();
if (main.hasAttribute("data-live")) followPage();
for (const form of document.forms) {
  if (form.hasAttribute("data-checked")) checkAsTyped(form);
  if (form.querySelector("textarea")) sendWithCare(form);
}
goToFault(document.querySelector("[aria-invalid]"));
// Or a reload would make another.
if (document.getElementById("new-token")) history.replaceState(null, "", location.href);
