// Points the navigation's Worklist link at the page and filters that this tab last showed.
const STORAGE_KEY = "worklist-query";

function updateLink() {
  const link = document.querySelector('header nav a[href="/"], header nav a[href^="/?"]');
  // Logged out: the search may name a patient, and must not pass to the next user.
  if (!link) return sessionStorage.removeItem(STORAGE_KEY);
  // The server sets the link's query on the worklist, and on a study that was opened from it.
  if (link.search || location.pathname === "/") sessionStorage.setItem(STORAGE_KEY, link.search);
  link.search = sessionStorage.getItem(STORAGE_KEY) ?? "";
}

updateLink();
