// Prints the answer of a tool loop in Vercel's AI SDK, with two of its providers, whole and then streamed.

import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

globalThis.AI_SDK_LOG_WARNINGS = false;
const anthropic = createAnthropic({ baseURL: process.env.OPENAI_BASE_URL });
const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => ({ Oslo: "19 degrees" })[city],
});

for (const model of [openai("m"), anthropic("m")]) {
  const options = { model, tools: { weather }, stopWhen: stepCountIs(3), prompt: "How is the weather in Oslo?" };
  console.log((await generateText(options)).text);
  console.log(await streamText(options).text);
}
