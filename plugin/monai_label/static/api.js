// MONAI Label's endpoints, and the login and lease renewal beside them.
const TIMEOUT_MS = 60_000;
const SESSION_PATH = "/review/session";

export class ApiError extends Error {
  /** `status` is the HTTP status, or 0 if there was no response. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let csrfToken = "";

async function sendRequest(method, path, body) {
  // The server rejects another session's token on reads too. Only the session itself is read without one.
  const headers = method === "GET" && path === SESSION_PATH ? {} : { "X-CSRF-Token": csrfToken };
  if (typeof body === "string") headers["Content-Type"] = "application/json";
  let response, text;
  try {
    response = await fetch(path, { method, headers, body, signal: AbortSignal.timeout(TIMEOUT_MS) });
    text = await response.text();
  } catch {
    throw new ApiError("The server cannot be reached.", 0);
  }
  const content = response.headers.get("Content-Type") === "application/json" && text ? JSON.parse(text) : null;
  if (response.ok) return content;
  const message = typeof content?.detail === "string" ? content.detail : `The server returned status ${response.status}.`;
  throw new ApiError(message, response.status);
}

export const logIn = (fields) => sendRequest("POST", SESSION_PATH, new URLSearchParams(fields));
export const logOut = () => sendRequest("DELETE", SESSION_PATH);

/** Returns the session's user. Later requests carry its CSRF token only if that user is `expectedName`, if given. */
export async function fetchUser(expectedName) {
  const user = await sendRequest("GET", SESSION_PATH);
  if (user.name === (expectedName ?? user.name)) csrfToken = user.csrf;
  return user;
}

export const getImageUrl = (frameId) => `/datastore/image?image=${frameId}`;
export const fetchInfo = () => sendRequest("GET", "/info/");
export const startTraining = () => sendRequest("POST", "/train/antrum?run_sync=true");

/** Returns the next frame, leased to the user, or null if none is available. */
export async function fetchNextSample(strategy, options) {
  const sample = await sendRequest("POST", `/activelearning/${strategy}`, JSON.stringify(options));
  return sample.id ? sample : null;
}

/** Renews the user's lease, and returns the frame's sample with `held` and `leased_to_other`. */
export const renewLease = (frameId) => sendRequest("POST", `/review/lease?image=${frameId}`);

/** Returns the model's result for the frame, or null if no model has scored it. */
export async function fetchPrediction(frameId) {
  try {
    return await sendRequest("POST", `/infer/antrum?image=${frameId}&output=json`);
  } catch (error) {
    if (error.status === 409) return null;
    throw error;
  }
}

/** Saves `label`, which is {label, site, regions}. `params` may have `finding`, `undo` and `expected`. */
export function saveLabel(frameId, label, params) {
  const body = new FormData();
  body.append("params", JSON.stringify(params));
  body.append("label", new Blob([JSON.stringify(label)]), "label.json");
  return sendRequest("PUT", `/datastore/label?image=${frameId}`, body);
}
