// Numbers, times and bytes as people read them.

const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
let skew = 0;

/** Times are told against the worker's clock, since the browser's may be wrong. */
export const setClock = (at) => (skew = at - Date.now() / 1000);
export const now = () => Date.now() / 1000 + skew;

export const number = (value) => value?.toLocaleString("en") ?? "–";
export const compact = (value) => (value === undefined ? "–" : short.format(Math.round(value * 100) / 100));
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const dateTime = (at) =>
  new Date(at * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
export const clock = (at) => new Date(at * 1000).toLocaleTimeString();
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
export const firstLine = (text) => text.split("\n", 1)[0].slice(0, 300);

export function span(seconds) {
  const [size, unit] = UNITS.find(([least]) => seconds >= least * (least > 60 ? 2 : 1)) ?? UNITS.at(-1);
  return `${Math.floor(Math.max(0, seconds) / size)} ${unit}`;
}

export function relative(at) {
  const ago = now() - at;
  return Math.abs(ago) < 2 ? "just now" : ago > 0 ? `${span(ago)} ago` : `in ${span(-ago)}`;
}

/** Spells out the characters that cannot be seen, or that would reorder the text around them. */
export const visible = (text) =>
  text.replace(
    /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

/** Indents JSON without reading its values, so that each number and key stays as it was sent. */
export function indented(text) {
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, 40))}`;
  return text.replace(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return (depth++, token + line());
    if (token === "}" || token === "]") return (depth--, line() + token);
    return token === "," ? `,${line()}` : token === ":" ? ": " : token.trim();
  });
}

export function hexDump(bytes) {
  const hex = (value, width) => value.toString(16).padStart(width, "0");
  const lines = [];
  for (let at = 0; at < bytes.length; at += 16) {
    const row = bytes.slice(at, at + 16);
    const digits = [...row].map((byte) => hex(byte.charCodeAt(0), 2)).join(" ");
    lines.push(`${hex(at, 4)}  ${digits.padEnd(47)}  ${row.replace(/[^ -~]/g, ".")}`);
  }
  return lines.join("\n");
}
