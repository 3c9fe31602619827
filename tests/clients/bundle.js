// Prints how a host starts an unpacked bundle: `node bundle.js FOLDER SETTINGS_AS_JSON`.
import { readFileSync } from "node:fs";
import { join, sep } from "node:path";

import { getMcpConfigForManifest } from "@anthropic-ai/mcpb";

const [folder, settings] = process.argv.slice(2);
const entry = await getMcpConfigForManifest({
  manifest: JSON.parse(readFileSync(join(folder, "manifest.json"), "utf8")),
  extensionPath: folder,
  userConfig: JSON.parse(settings),
  systemDirs: {},
  pathSeparator: sep,
});
console.log(JSON.stringify(entry));
