// The administration pages: safe reloads, a new token, the progress of jobs, and the destination test.
const POLL_INTERVAL_MS = 1000;

// This turns the response to a POST into a GET in the history, so that a reload repeats nothing.
history.replaceState(null, "", document.querySelector("[data-page-path]").dataset.pagePath);

addEventListener("pagehide", () => document.querySelector("#new-token")?.remove());

document.querySelector("#copy-secret")?.addEventListener("click", async ({ target }) => {
  const secret = document.querySelector("#secret");
  getSelection().selectAllChildren(secret);
  try {
    await navigator.clipboard.writeText(secret.textContent);
    target.textContent = "Copied";
  } catch {
    target.textContent = "Press Ctrl+C"; // the clipboard API needs TLS or loopback
  }
});

/** Shows the progress of the job that `element` names, and reloads the page when it has ended. */
async function pollProgress(element) {
  const [bar, text] = element.children;
  try {
    const response = await fetch(`/admin/models/progress?job=${element.dataset.job}`, { headers: { "Antrum-Poll": "1" } });
    const progress = response.ok ? await response.json() : null;
    if (!progress) return location.reload();
    const { stage, completed, total } = progress;
    if (completed < total) {
      Object.assign(bar, { max: total, value: completed });
      text.textContent = `${stage}: ${completed} of ${total}`;
    } else {
      bar.removeAttribute("value");
      text.textContent = total ? `${stage}: done. Computing…` : `${stage}…`;
    }
  } catch {
    text.textContent = "The service does not answer. Trying again…";
  }
  setTimeout(pollProgress, POLL_INTERVAL_MS, element);
}

/** Replaces `checklist` with one whose destinations have been tested. */
async function testDestinations(checklist) {
  const form = document.querySelector("#check-again");
  try {
    const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) throw new Error(`HTTP status ${response.status}`);
    checklist.replaceWith(page.querySelector("#checklist"));
  } catch (error) {
    checklist.ariaBusy = "false";
    for (const row of checklist.querySelectorAll("[data-state=untested]")) {
      row.querySelector(".badge").textContent = "Untested";
      row.cells[2].textContent = `The test did not run (${error.message}). Check again.`;
    }
  }
}

document.querySelectorAll("[data-job]").forEach(pollProgress);
document.querySelectorAll("#checklist[aria-busy=true]").forEach(testDestinations);
