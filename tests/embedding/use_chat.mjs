// The `ai` package's own client, as `useChat` runs it. Each line of input is an expression, answered by the chat's state.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [tools, api, fromTheDocs] = process.argv.slice(2);
const ai = await import(pathToFileURL(createRequire(`${tools}/`).resolve("ai")));

class Chat extends ai.AbstractChat {}

let chat, network, requests = 0; // a request waits for `network`, and fails with it

async function load(user) {
  const headers = { "x-user": user };
  const messages = await (await fetch(`${api}/c-1`, { headers })).json();
  if (messages.length) await ai.validateUIMessages({ messages });
  await chat?.stop();
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => state.messages.push(structuredClone(message)),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
    snapshot: (it) => structuredClone(it),
  };
  const counted = async (...request) => (requests++, await network, fetch(...request));
  chat = new Chat({
    id: "c-1",
    state,
    transport: new ai.DefaultChatTransport({ api, headers, fetch: counted }),
    sendAutomaticallyWhen: new Function(`${fromTheDocs}; return sendAutomaticallyWhen`)(),
  });
}

for await (const line of createInterface({ input: process.stdin })) {
  await eval(line);
  console.log(JSON.stringify({ status: chat.status, error: chat.error?.message, messages: chat.messages, requests }));
}
process.exit(0);
