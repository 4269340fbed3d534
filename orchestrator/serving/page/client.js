// The HTTP client. A failed request throws an Error whose message can be shown to the user.

export async function sendRequest(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("Cannot connect to the server. Check that it is still running.");
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => ({}));
  throw new Error(errorBody.detail ?? `The server responded with status ${response.status}.`);
}

export function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) });
}

export function uploadFile(path, file) {
  const body = new FormData();
  body.append("files", file);
  return sendRequest(path, { method: "POST", body });
}
