// Adds three things to the portal's pages: live updates, a log that grows, and a form that is checked
// as it is typed. Every form also works without this script.

const RETRY_DELAY_MS = 2000;
/** The server sends an event at least every 15 seconds, so a longer silence means a broken stream. */
const SILENCE_TIMEOUT_MS = 40000;
/** How long typing must pause before the form is checked. */
const CHECK_DELAY_MS = 400;
const MAX_LOG_CHARACTERS = 500000;
/** A log that is scrolled to within this many pixels of its end stays at its end as it grows. */
const LOG_END_MARGIN_PX = 30;
// eslint-disable-next-line no-control-regex
const ANSI_ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const clockFormat = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

/** Whether the browser is about to leave this page. */
let isLeaving = false;

// Updating the page

/**
 * Shows times in the browser's time zone, and puts that zone into the forms that ask for it.
 * @param {ParentNode} root
 */
function applyTimeZone(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.title = date.toLocaleString(undefined, { timeZoneName: "short" });
    if (time.classList.contains("clock")) {
      time.textContent = clockFormat.format(date);
    }
  }
  for (const input of root.querySelectorAll("input[name=zone]")) {
    input.setAttribute("value", clockFormat.resolvedOptions().timeZone);
  }
}

/**
 * What identifies an element across updates: its id or, for a table row, the target of its first link.
 * @param {Element} element
 * @returns {string} Empty if the element has no identity.
 */
function identityOf(element) {
  const link = element.nodeName === "TR" && element.querySelector("a");
  return (link && link.getAttribute("href")) || element.id;
}

/**
 * An old node is updated to a new one only if both have the same key.
 * @param {Node} node
 * @returns {string}
 */
function keyOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  return `${node.nodeName} ${identityOf(node)} ${node.getAttribute("data-feed")}`;
}

/**
 * Finds the old node that corresponds to `wanted`. An element with an identity may be any sibling
 * from `first` on. Any other node must be `first` itself.
 * @param {ChildNode | null} first
 * @param {Node} wanted
 * @returns {ChildNode | null}
 */
function findCounterpart(first, wanted) {
  const key = keyOf(wanted);
  const hasIdentity = wanted instanceof Element && identityOf(wanted) !== "";
  for (let node = first; node; node = node.nextSibling) {
    if (keyOf(node) === key) return node;
    if (!hasIdentity) break;
  }
  return null;
}

/**
 * Removes `first` and the siblings after it, up to but not including `end`.
 * @param {ChildNode | null} first
 * @param {ChildNode | null} end Null to remove all that follow.
 */
function removeSiblings(first, end) {
  let node = first;
  while (node && node !== end) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
}

/**
 * Makes the children of `old` equal those of `fresh`. Only what differs is changed, so the focus, the
 * scroll positions and whatever has been typed all stay.
 * @param {Node} old
 * @param {Node} fresh
 */
function patchChildren(old, fresh) {
  let unmatched = old.firstChild;
  for (const wanted of Array.from(fresh.childNodes)) {
    const counterpart = findCounterpart(unmatched, wanted);
    if (counterpart) {
      removeSiblings(unmatched, counterpart);
      unmatched = counterpart.nextSibling;
      patchNode(counterpart, wanted);
    } else {
      old.insertBefore(wanted, unmatched);
    }
  }
  removeSiblings(unmatched, null);
}

/**
 * Makes `old` equal `fresh`, which has the same key.
 * @param {Node} old
 * @param {Node} fresh
 */
function patchNode(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  // A log is filled from its own stream, and the server's copy of its element is empty.
  if (old.hasAttribute("data-feed")) return;
  for (const { name } of Array.from(old.attributes)) {
    // A section that the visitor has unfolded stays open.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of Array.from(fresh.attributes)) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

/** @param {ParentNode} content The new content of `main`. */
function updateMain(content) {
  applyTimeZone(content);
  patchChildren(main, content);
  followLog();
}

/**
 * Shows a warning about the connection at the top of the page.
 * @param {string} text Empty to hide the banner.
 * @param {string} [reloadLabel] Adds a link that loads this page again.
 */
function setBanner(text, reloadLabel) {
  const banner = /** @type {HTMLElement} */ (document.getElementById("connection"));
  if (banner.dataset.text === text) return;
  const line = document.createElement("p");
  line.append(text, " ");
  if (reloadLabel) {
    const link = document.createElement("a");
    link.href = location.href.split("#")[0];
    link.text = reloadLabel;
    line.append(link);
  }
  banner.replaceChildren(line);
  banner.dataset.text = text;
  banner.hidden = text === "";
}

// Event streams

/**
 * Receives server-sent events, and reconnects whenever the stream breaks. The stream is closed while
 * the tab is hidden, because a browser has only six connections to each host.
 * @param {() => string} getUrl Called for each connection.
 * @param {Record<string, (text: string, id: string) => void>} handlers One for each kind of event.
 * @param {() => void} onDisconnect
 * @returns {() => void} A function that ends the subscription.
 */
function subscribe(getUrl, handlers, onDisconnect) {
  /** @type {EventSource | undefined} */
  let source;
  // The silence timeout while the stream is open, and the delay before reconnecting while it is not.
  let timer = 0;

  const close = () => {
    clearTimeout(timer);
    if (source) source.close();
  };
  const reconnectLater = () => {
    close();
    timer = setTimeout(open, RETRY_DELAY_MS);
    onDisconnect();
  };
  const restartSilenceTimeout = () => {
    clearTimeout(timer);
    timer = setTimeout(reconnectLater, SILENCE_TIMEOUT_MS);
  };
  const open = () => {
    close();
    if (document.hidden) return;
    source = new EventSource(getUrl());
    source.onerror = reconnectLater;
    restartSilenceTimeout();
    for (const [kind, handle] of Object.entries(handlers)) {
      source.addEventListener(kind, (event) => {
        restartSilenceTimeout();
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

/** Keeps the page up to date. src/server/live.rs describes the events. */
function followPage() {
  let serverError = "";
  let updatedAt = new Date();

  const markUpToDate = () => {
    serverError = "";
    updatedAt = new Date();
    setBanner("");
  };
  /** @type {Record<string, (text: string) => void>} */
  const handlers = {
    page: (html) => {
      const template = document.createElement("template");
      template.innerHTML = html;
      updateMain(template.content);
      markUpToDate();
    },
    same: markUpToDate,
    trouble: (message) => {
      serverError = message;
    },
    "logged-out": () => {
      unsubscribe();
      setBanner("Your session has ended, so this page no longer changes.", "Log in again");
    },
  };
  const onDisconnect = () => {
    // Leaving the page breaks the stream too, and needs no warning.
    if (isLeaving) return;
    const advice = "It tries again by itself. If that fails for long, run remuda status.";
    setBanner(`Disconnected: this is how things stood at ${clockFormat.format(updatedAt)}. ${serverError} ${advice}`);
  };
  const unsubscribe = subscribe(() => location.pathname + location.search, handlers, onDisconnect);
}

// The log

/**
 * Turns output into what a terminal would show: escape codes go, and a carriage return starts its
 * line again. A carriage return at the very end is kept, because a line feed may follow it.
 * @param {string} output
 * @returns {string}
 */
function asTerminalShows(output) {
  const lines = output.replace(ANSI_ESCAPES, "").replace(/\r+\n/g, "\n").split("\n");
  return lines.map((line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1)).join("\n");
}

/** The text of a log in a `pre` element. It keeps only about the last MAX_LOG_CHARACTERS. */
class LogPane {
  /** @param {Element} element */
  constructor(element) {
    this.element = element;
    /** The unfinished line at the end, which later output may still overwrite. */
    this.lastLine = element.appendChild(document.createTextNode(""));
    /** The number of characters before `lastLine`. */
    this.finishedLength = 0;
  }

  isEmpty() {
    return this.finishedLength + this.lastLine.length === 0;
  }

  /** @param {string} output */
  append(output) {
    const { element, lastLine } = this;
    const wasAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < LOG_END_MARGIN_PX;

    const text = asTerminalShows(lastLine.data + output);
    // A line that never ends counts as finished once it is too long, so that it too can be dropped.
    const finished = text.length > MAX_LOG_CHARACTERS ? text.length : text.lastIndexOf("\n") + 1;
    if (finished > 0) lastLine.before(text.slice(0, finished));
    lastLine.data = text.slice(finished);
    this.finishedLength += finished;

    while (this.finishedLength > MAX_LOG_CHARACTERS && element.childNodes.length > 2) {
      const oldest = /** @type {Text} */ (element.firstChild);
      this.finishedLength -= oldest.length;
      oldest.remove();
    }
    if (wasAtEnd) element.scrollTop = element.scrollHeight;
  }
}

/**
 * Fills a log's container from the URL in its `data-feed`. src/pages/job/log.rs describes the events.
 * @param {Element} container
 * @returns {() => void} A function that stops it.
 */
function streamLog(container) {
  const [paneElement, status] = Array.from(container.children);
  const pane = new LogPane(paneElement);
  let offset = "";
  let serverError = "";

  /** @type {Record<string, (text: string, id: string) => void>} */
  const handlers = {
    text: (output, nextOffset) => {
      if (output) pane.append(output);
      offset = nextOffset;
      serverError = "";
      status.textContent = pane.isEmpty() ? "It has written nothing yet." : "Following. New lines appear by themselves.";
    },
    trouble: (message) => {
      serverError = message;
    },
    end: (message) => {
      unsubscribe();
      status.textContent = message || (pane.isEmpty() ? "It wrote nothing." : "The log ends here.");
    },
  };
  const onDisconnect = () => {
    status.textContent = `${serverError || "The log has broken off."} Trying again.`;
  };
  const getUrl = () => `${container.getAttribute("data-feed")}&offset=${offset}`;
  const unsubscribe = subscribe(getUrl, handlers, onDisconnect);
  return unsubscribe;
}

/** @type {{ container: Element, stop: () => void } | null} */
let followedLog = null;

/** Follows the log that the page shows. An update may add one, or replace it with another attempt's. */
function followLog() {
  const container = main.querySelector("[data-feed]");
  if (followedLog) {
    if (followedLog.container === container) return;
    followedLog.stop();
  }
  followedLog = container && { container, stop: streamLog(container) };
}

// Forms

/** @param {Response} response The answer to a request about a form that the server did not handle. */
function showFormFailure(response) {
  if (response.status === 401) {
    setBanner("Your session has ended. Log in again in another tab, and what you typed here stays.");
  } else {
    setBanner("The cluster cannot look at this just now. What you typed stays; try again in a moment.");
  }
}

/** @param {unknown} error */
function showFormDisconnected(error) {
  setBanner(`Disconnected (${error}). What you typed stays; try again in a moment.`);
}

/**
 * Holds a form back until the server has shown that it is up and that the session is valid.
 * Otherwise an error page would replace a form that took a long time to fill in.
 * @param {HTMLFormElement} form
 */
function probeBeforeSubmit(form) {
  let isResubmitting = false;
  form.addEventListener("submit", async (event) => {
    if (isResubmitting || event.defaultPrevented) return;
    event.preventDefault();
    try {
      const response = await fetch(form.action, { method: "HEAD" });
      if (!response.ok) {
        showFormFailure(response);
        return;
      }
      setBanner("");
      isResubmitting = true;
      form.requestSubmit(event.submitter);
      isResubmitting = false;
    } catch (error) {
      showFormDisconnected(error);
    }
  });
}

/**
 * @param {HTMLTextAreaElement} textArea
 * @param {number} index The line's position, from 0.
 */
function selectLine(textArea, index) {
  const lines = textArea.value.split("\n");
  if (index < 0 || index >= lines.length) return;
  const start = lines.slice(0, index).reduce((sum, line) => sum + line.length + 1, 0);
  textArea.setSelectionRange(start, start + lines[index].length);
  textArea.scrollTop = (textArea.scrollHeight * index) / lines.length - textArea.clientHeight / 2;
}

/** Focuses the first field with an error. In a text area, it selects the line that the error names. */
function focusFirstError() {
  const field = document.querySelector("[aria-invalid]");
  if (!(field instanceof HTMLElement)) return;
  field.focus();
  const note = field.nextElementSibling;
  const lineNumber = note && /[Ll]ine (\d+)/.exec(note.textContent || "");
  if (field instanceof HTMLTextAreaElement && lineNumber) {
    selectLine(field, Number(lineNumber[1]) - 1);
  }
}

/**
 * Posts the form at each pause in typing, and shows the page that comes back.
 * @param {HTMLFormElement} form
 */
function checkWhileTyping(form) {
  let timer = 0;
  // Aborts the check in flight, whose answer would overwrite a newer one's.
  let controller = new AbortController();

  const check = async () => {
    const fields = Array.from(new FormData(form), ([name, value]) => [name, String(value)]);
    const { signal } = controller;
    try {
      const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(fields), signal });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (signal.aborted) return;
      const content = page.querySelector("main");
      // An error page or the login page lacks the form.
      if (content && page.querySelector("[data-checked]")) {
        setBanner("");
        updateMain(content);
      } else {
        showFormFailure(response);
      }
    } catch (error) {
      if (!signal.aborted) showFormDisconnected(error);
    }
  };
  const cancelCheck = () => {
    clearTimeout(timer);
    controller.abort();
    controller = new AbortController();
  };
  const scheduleCheck = () => {
    cancelCheck();
    timer = setTimeout(check, CHECK_DELAY_MS);
  };

  form.addEventListener("input", scheduleCheck);
  form.addEventListener("submit", (event) => {
    cancelCheck();
    if (event.submitter instanceof HTMLButtonElement && event.submitter.value === "check") {
      event.preventDefault();
      check();
    }
  });
  // After Back or Forward, the browser restores what was typed without an input event.
  const [navigation] = performance.getEntriesByType("navigation");
  if (navigation instanceof PerformanceNavigationTiming && navigation.type === "back_forward") {
    scheduleCheck();
  }
}

/**
 * Asks the question in a button's `data-confirm`, and keeps a double click from posting twice, which
 * would retry a job twice.
 * @param {SubmitEvent} event
 */
function guardSubmit(event) {
  if (event.defaultPrevented) return;
  const form = /** @type {HTMLFormElement} */ (event.target);
  const question = event.submitter && event.submitter.dataset.confirm;
  if (form.hasAttribute("aria-busy") || (question && !confirm(question))) {
    event.preventDefault();
  } else if (form.method === "post") {
    form.setAttribute("aria-busy", "true");
    setTimeout(() => form.removeAttribute("aria-busy"), RETRY_DELAY_MS);
  }
}

// Start

addEventListener("beforeunload", () => {
  isLeaving = true;
  // A download fires this event too, and then the page stays.
  setTimeout(() => {
    isLeaving = false;
  }, RETRY_DELAY_MS);
});
document.addEventListener("submit", guardSubmit);

applyTimeZone(document);
followLog();
if (main.hasAttribute("data-live")) followPage();
for (const form of document.forms) {
  if (form.hasAttribute("data-checked")) checkWhileTyping(form);
  if (form.querySelector("textarea")) probeBeforeSubmit(form);
}
focusFirstError();
// A new token is shown in the answer to a POST. Without this, a reload would create another token.
if (document.getElementById("new-token")) history.replaceState(null, "", location.href);
