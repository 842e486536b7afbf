// Plays a Spring AMQP service with amqplib. Peer.java does the same with the Java client, and has the usage.
const amqp = require("amqplib");
const zlib = require("zlib");

const [url, mode, place, argument] = process.argv.slice(2);
const text = (kind) => Buffer.from(`{"kind":"${kind}","name":"张三"}`);

async function publish(channel) {
  const send = (kind, contentType, contentEncoding, body, messageId) =>
    channel.publish(place, argument, body, {
      contentType,
      contentEncoding,
      messageId,
      persistent: true,
      priority: 0,
      headers: {
        __TypeId__: "org.example.Email",
        spring_listener_return_correlation: "one-for-the-template",
        spring_returned_message_correlation: kind,
      },
    });
  send("jackson", "application/json", "UTF-8", text("jackson"));
  send("jackson", "application/json", "UTF-8", text("jackson"));
  send("string", "text/plain", "UTF-8", text("string"));
  for (const label of ["gzip", "gzip:UTF-8", "gzip, UTF-8"]) {
    send(label, "application/json", label, zlib.gzipSync(text(label)));
  }
  send("with-id", "application/json", "UTF-8", text("with-id"), "own-id");
  // Java's serialised form of the string "hi".
  send("java", "application/x-java-serialized-object", undefined, Buffer.from("aced00057400026869", "hex"));
  await channel.waitForConfirms();
}

async function consume(channel) {
  for (let message; (message = await channel.get(place, { noAck: true })); ) {
    const { messageId, contentType, contentEncoding, deliveryMode, headers } = message.properties;
    const fields = [messageId, contentType, contentEncoding, deliveryMode, headers?.__TypeId__, message.content];
    console.log(fields.map((field) => field ?? "null").join("|"));
  }
}

(async () => {
  const connection = await amqp.connect(url);
  await (mode === "publish" ? publish : consume)(await connection.createConfirmChannel());
  await connection.close();
})();
