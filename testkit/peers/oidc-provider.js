// An OpenID Connect provider on loopback. Arguments: its port, the redirect URL, and a JSON file of
// each account's claims, which is read at every login.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, redirectUrl, accountsPath] = process.argv.slice(2);
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "antrum", client_secret: "a secret+with:symbols", redirect_uris: [redirectUrl] }],
  claims: { openid: ["sub"], profile: ["preferred_username", "family_name", "given_name"], groups: ["groups"] },
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } }, // those pages load a font from another host
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...JSON.parse(readFileSync(accountsPath))[sub] }) }),
});
const handleRequest = provider.callback();

createServer(async (request, response) => {
  if (!request.url.startsWith("/interaction/")) return handleRequest(request, response);
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><label>Account <input name="account"></label></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  const grant = new provider.Grant({ accountId, clientId: "antrum" });
  grant.addOIDCScope("openid profile groups");
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}).listen(Number(port), "127.0.0.1");
