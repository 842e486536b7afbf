// Decodes exports of spans with OpenTelemetry's own definitions, and prints them in OTLP's JSON form.
// The argument is a file with a list of requests, each with its headers and its body in hex.

const assert = require("node:assert");
const fs = require("node:fs");
const { opentelemetry } = require("@opentelemetry/otlp-transformer/build/src/generated/root.js");

const Request = opentelemetry.proto.collector.trace.v1.ExportTraceServiceRequest;
const ID_BYTES = { traceId: 16, spanId: 8, parentSpanId: 8 };

// OTLP's JSON differs from protobuf's in having ids in hex.
const withIds = (text, from, to) =>
  JSON.parse(text, (key, value) => {
    if (!ID_BYTES[key]) return value;
    assert.equal(Buffer.from(value, from).length, ID_BYTES[key]);
    return Buffer.from(value, from).toString(to);
  });

const plain = (bytes) =>
  withIds(JSON.stringify(Request.toObject(Request.decode(bytes), { longs: String, bytes: String })), "base64", "hex");

// Either way, a field that the definitions do not know would be lost on the way back.
function decode({ headers, body }) {
  const bytes = Buffer.from(body, "hex");
  const text = new TextDecoder("utf-8", { fatal: true });
  if (headers["content-type"] === "application/x-protobuf") {
    assert.equal(Request.encode(Request.decode(bytes)).finish().length, bytes.length);
    return plain(bytes);
  }
  assert.equal(headers["content-type"], "application/json");
  const decoded = plain(Request.encode(Request.fromObject(withIds(text.decode(bytes), "hex", "base64"))).finish());
  assert.deepStrictEqual(decoded, JSON.parse(text.decode(bytes)));
  return decoded;
}

console.log(JSON.stringify(JSON.parse(fs.readFileSync(process.argv[2], "utf8")).map(decode)));
