// Plays a Spring AMQP service with the Java client that Spring uses, and with the properties that Spring sets.
//
//   URL publish EXCHANGE ROUTING_KEY   sends one message of each kind, and one of them twice
//   URL consume QUEUE                  prints each message that is waiting
import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.GetResponse;
import java.io.ByteArrayOutputStream;
import java.io.ObjectOutputStream;
import java.io.PrintStream;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.zip.GZIPOutputStream;

public class Peer {
  static Channel channel;
  static String[] words;

  static byte[] text(String kind) {
    return ("{\"kind\":\"" + kind + "\",\"name\":\"\u5f20\u4e09\"}").getBytes(UTF_8);
  }

  static void send(String kind, String type, String encoding, byte[] body, String id) throws Exception {
    Map<String, Object> headers = Map.of(
        "__TypeId__", "org.example.Email",
        "spring_listener_return_correlation", "one-for-the-template",
        "spring_returned_message_correlation", kind);
    AMQP.BasicProperties properties = new AMQP.BasicProperties.Builder()
        .contentType(type).contentEncoding(encoding).messageId(id).deliveryMode(2).priority(0).headers(headers).build();
    channel.basicPublish(words[2], words[3], true, properties, body);
  }

  static void publish() throws Exception {
    channel.confirmSelect();
    send("jackson", "application/json", "UTF-8", text("jackson"), null);
    send("jackson", "application/json", "UTF-8", text("jackson"), null);
    send("string", "text/plain", "UTF-8", text("string"), null);
    for (String label : List.of("gzip", "gzip:UTF-8", "gzip, UTF-8")) {
      ByteArrayOutputStream packed = new ByteArrayOutputStream();
      try (GZIPOutputStream stream = new GZIPOutputStream(packed)) {
        stream.write(text(label));
      }
      send(label, "application/json", label, packed.toByteArray(), null);
    }
    send("with-id", "application/json", "UTF-8", text("with-id"), "own-id");
    ByteArrayOutputStream serialised = new ByteArrayOutputStream();
    try (ObjectOutputStream stream = new ObjectOutputStream(serialised)) {
      stream.writeObject(new HashMap<>(Map.of("kind", "java")));
    }
    send("java", "application/x-java-serialized-object", null, serialised.toByteArray(), null);
    channel.waitForConfirmsOrDie();
  }

  static void consume() throws Exception {
    PrintStream out = new PrintStream(System.out, true, UTF_8);
    for (GetResponse message; (message = channel.basicGet(words[2], true)) != null; ) {
      AMQP.BasicProperties got = message.getProps();
      Object type = got.getHeaders() == null ? null : got.getHeaders().get("__TypeId__");
      out.printf("%s|%s|%s|%s|%s|%s%n", got.getMessageId(), got.getContentType(), got.getContentEncoding(),
          got.getDeliveryMode(), type, new String(message.getBody(), UTF_8));
    }
  }

  public static void main(String[] arguments) throws Exception {
    words = arguments;
    ConnectionFactory factory = new ConnectionFactory();
    factory.setUri(words[0].replaceAll("/$", ""));
    try (Connection connection = factory.newConnection()) {
      channel = connection.createChannel();
      if (words[1].equals("publish")) {
        publish();
      } else {
        consume();
      }
    }
  }
}
