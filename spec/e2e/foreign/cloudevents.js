// Sends events that the CloudEvents SDK has written, each of them twice. Usage: URL EXCHANGE
const amqp = require("amqplib");
const { CloudEvent, HTTP, Kafka } = require("cloudevents");

const [url, exchange] = process.argv.slice(2);
const event = (id, data) => new CloudEvent({ id, source: "/shop", type: "paid", data });

(async () => {
  const connection = await amqp.connect(url);
  const channel = await connection.createConfirmChannel();
  for (const { headers, body } of [
    HTTP.structured(event("structured", { name: "Zoë" })),
    HTTP.structured(event("bytes", Buffer.from("Zoë"))),
    HTTP.binary(event("binary", { name: "Zoë" })),
    Kafka.binary(event("kafka", JSON.stringify({ name: "Zoë" }))),
  ]) {
    const options = { headers, contentType: headers["content-type"] };
    channel.publish(exchange, "job", Buffer.from(body), options);
    channel.publish(exchange, "job", Buffer.from(body), options);
  }
  await channel.waitForConfirms();
  await connection.close();
})();
