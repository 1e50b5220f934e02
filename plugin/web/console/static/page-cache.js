// A browser may keep a page in its back/forward cache despite Cache-Control: no-store.
// Such a page is hidden and requested again, so that it cannot be read after a logout.
addEventListener("pagehide", (event) => {
  if (event.persisted) document.body.hidden = true;
});
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload();
});
