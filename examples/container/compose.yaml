# A worker with its own RabbitMQ and Redis, for development. The app is the folder ./app, or the one that APP names.

name: moonpost

services:
  worker:
    image: moonpost
    build:
      context: ../..
      dockerfile: examples/container/Containerfile
    command: [dev]
    volumes:
      - ${APP:-./app}:/app
    environment:
      MOONPOST_AMQP_URL: amqp://moonpost:moonpost@rabbitmq
      MOONPOST_REDIS_URL: redis://redis
      MOONPOST_ADMIN: 0.0.0.0:8479
      MOONPOST_ADMIN_TOKEN: ${MOONPOST_ADMIN_TOKEN:-only-for-development}
    ports:
      - 127.0.0.1:8479:8479
    stop_grace_period: 40s
    # A worker waits for its servers by itself, so they only need to be started.
    depends_on: [rabbitmq, redis]

  rabbitmq:
    image: rabbitmq:4
    hostname: rabbitmq # It finds its data by this name.
    environment:
      RABBITMQ_DEFAULT_USER: moonpost
      RABBITMQ_DEFAULT_PASS: moonpost
    volumes:
      - rabbitmq:/var/lib/rabbitmq

  redis:
    image: redis:7
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes:
      - redis:/data

volumes:
  rabbitmq:
  redis:
