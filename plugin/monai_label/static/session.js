// The login form. It replaces the review while there is no session, and the review keeps its state.
import * as api from "./api.js";
import { $, showMessage } from "./dom.js";

const form = $("#login");
const sessionChannel = new BroadcastChannel("session"); // tells other tabs of a login or logout
let user = null;
let pendingLogin = null;

function setLoginFormVisible(isVisible) {
  form.hidden = !isVisible;
  for (const selector of ["#review", "#account"]) $(selector).hidden = isVisible;
  if (!isVisible) return;
  $("#training").close();
  (user ? form.password : form.elements.name).focus();
}

/** Loads the session's user. If the user or their permissions have changed, reloads the page, so that nothing carries over. */
async function loadUser() {
  const sessionUser = await api.fetchUser(user?.name);
  if (user && ["name", "blind", "role"].some((key) => sessionUser[key] !== user[key])) {
    $("#review").hidden = true;
    $("#training").close();
    location.reload();
    return new Promise(() => {}); // the page is unloading
  }
  user = sessionUser;
  $("#user").textContent = `${user.full_name} (${user.blind ? "blind " : ""}${user.role})`;
  document.body.classList.toggle("blind", user.blind);
  setLoginFormVisible(false);
  pendingLogin?.resolve();
  pendingLogin = null;
}

/** Verifies that the session is still that of the page's user, and reveals the review if the tab is visible. */
async function verifySession() {
  try {
    await loadUser();
  } catch (error) {
    if (error.status === 401) showLoginForm(error);
  }
  document.body.classList.toggle("unverified", document.hidden);
}

function showLoginForm(error) {
  const loginMessage = user ? "Your login has ended. Log in again to continue with the same frame." : "";
  showMessage($("[role=alert]", form), error.status === 401 ? loginMessage : error.message);
  if (pendingLogin) return;
  pendingLogin = Promise.withResolvers();
  form.elements.name.value = user?.name ?? "";
  setLoginFormVisible(true);
}

/** Returns whether the review is hidden, by the login form or until the session has been verified. */
export const isReviewHidden = () => $("#review").hidden || document.body.classList.contains("unverified");

/** Resolves to the user once there is a session, and shows the login form until then. */
export async function requireSession() {
  try {
    await loadUser();
  } catch (error) {
    showLoginForm(error);
    await pendingLogin.promise;
  }
  return user;
}

/** Returns the result of `sendRequest()`. After a 401, restores the session and calls it once more. */
export async function sendWithSession(sendRequest) {
  try {
    return await sendRequest();
  } catch (error) {
    if (error.status !== 401) throw error;
    await requireSession();
    return sendRequest();
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  $("button", form).disabled = true;
  try {
    await api.logIn(new FormData(form));
    sessionChannel.postMessage("login");
    await loadUser();
  } catch (error) {
    showMessage($("[role=alert]", form), error.message);
  }
  form.password.value = "";
  $("button", form).disabled = false;
});

$("#log-out").addEventListener("click", async () => {
  try {
    await api.fetchUser(); // the login may have been renewed in another tab
    await api.logOut();
  } catch (error) {
    if (error.status !== 401) return showMessage($("#error"), `Not logged out. ${error.message}`);
  }
  sessionChannel.postMessage("logout");
  $("#review").hidden = true;
  location.reload();
});

// The console shares the session cookie but has another origin, so its logins and logouts are not broadcast.
sessionChannel.addEventListener("message", verifySession);
addEventListener("focus", verifySession);
document.addEventListener("visibilitychange", () => {
  document.body.classList.add("unverified");
  if (!document.hidden) verifySession();
});
