// Keeps the page's figures fresh, and asks before a button acts on many rows. All else works without it.

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

const main = document.querySelector("main");

// A part that has the keyboard's focus, or selected text, is left as it is.
function isInUse(part) {
  const selection = getSelection();
  return part.contains(document.activeElement) || (!selection.isCollapsed && selection.containsNode(part, true));
}

function show(fresh) {
  const ids = (parent) => [...parent.children].map((part) => part.id).join();
  if (ids(fresh) !== ids(main)) return main.replaceChildren(...fresh.children);
  for (const part of [...fresh.children]) {
    const old = document.getElementById(part.id);
    if (!old.isEqualNode(part) && !isInUse(old)) old.replaceWith(part);
  }
}

async function poll() {
  if (!document.hidden) {
    let fresh = null;
    try {
      const body = new URLSearchParams({ csrf: main.dataset.csrf });
      const response = await fetch(main.dataset.watch, { method: "POST", body });
      fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    } catch {
      // It is said below.
    }
    document.getElementById("offline").hidden = Boolean(fresh);
    if (fresh) show(fresh);
  }
  setTimeout(poll, main.dataset.seconds * 1000);
}

if (main.dataset.watch) setTimeout(poll, 500);
