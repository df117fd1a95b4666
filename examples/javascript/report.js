// Drives examples/report with the official NATS client: starts a run, approves its draft, and prints the result.
//   npm install && node report.js outages
import { randomUUID } from "node:crypto";
import { connect } from "@nats-io/transport-node";

const env = process.env;
const [ns, sender] = [env.PERDURE_NAMESPACE ?? "perdure", env.PERDURE_SENDER ?? "local"];
const nats = await connect({
  servers: env.PERDURE_NATS_URL ?? "nats://127.0.0.1:4222",
  inboxPrefix: `${ns}.reply.${sender}`,
  ...(env.PERDURE_NATS_PASSWORD && { user: sender, pass: env.PERDURE_NATS_PASSWORD }),
});

function accepted(message) {
  const answer = message.json();
  if (!answer.ok) throw new Error(`${answer.error.code}: ${answer.error.message}`);
  return answer;
}

async function command(verb, body) {
  const request_id = randomUUID();
  const receipts = nats.subscribe(`${ns}.reply.${sender}.${request_id}`, { max: 1, timeout: 30_000 });
  nats.publish(`${ns}.cmd.${sender}.workflow.report.${verb}`, JSON.stringify({ request_id, ...body }));
  for await (const receipt of receipts) return accepted(receipt);
}

async function status(id) {
  const subject = `${ns}.query.${sender}.workflow.report.status`;
  return accepted(await nats.request(subject, JSON.stringify({ id, wait: 1 }), { timeout: 30_000 }));
}

try {
  const { id } = await command("start", { input: { topic: process.argv[2] ?? "outages" } });
  let run = await status(id);
  for (; !["completed", "errored", "cancelled"].includes(run.status); run = await status(id)) {
    for (const approval of run.approvals) await command("approve", { approval: approval.id, reason: "reads well" });
  }
  if (run.error) throw new Error(run.error.message);
  console.log(JSON.stringify(run.output));
} finally {
  await nats.close();
}
