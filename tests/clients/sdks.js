// The same as sdks.py, with OpenAI's SDK for Node. Usage: sdks.js URL KEY MODEL...

import OpenAI from "openai";

const [url, apiKey, ...models] = process.argv.slice(2);
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey });

const object = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const colour = { name: "colour", schema: object({ shade: object({ name: { type: "string" } }) }) };

async function chat(model) {
  const ask = (content) => ({ model, messages: [{ role: "user", content }] });
  const response_format = { type: "json_schema", json_schema: colour };
  const plain = await client.chat.completions.create(ask("plain"));
  const structured = await client.chat.completions.parse({ ...ask("structured"), response_format });
  return [
    plain.choices[0].message.content,
    await client.chat.completions.stream(ask("streamed")).finalContent(),
    structured.choices[0].message.parsed.shade.name,
  ];
}

async function responses(model) {
  const text = { format: { type: "json_schema", ...colour } };
  const plain = await client.responses.create({ model, input: "plain" });
  const streamed = await client.responses.stream({ model, input: "streamed" }).finalResponse();
  const structured = await client.responses.parse({ model, input: "structured", text });
  return [plain.output_text, streamed.output[0].content[0].text, structured.output_parsed.shade.name];
}

for (const model of models) {
  for (const ask of [chat, responses]) {
    console.log(JSON.stringify({ client: ask.name, model, answers: await ask(model) }));
  }
}
