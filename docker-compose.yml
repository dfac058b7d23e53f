# The services in topics/, on Kafka, PostgreSQL and MariaDB. For trying out: the passwords are public,
# and the ports are open on loopback only.
name: ismstream

services:
  kafka:
    image: apache/kafka:4.3.2
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"

  postgres:
    image: postgres:15
    command: ["-c", "max_prepared_transactions=20", "-c", "wal_level=logical"]
    ports: ["127.0.0.1:5432:5432"]
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: example
      POSTGRES_DB: shop
    volumes: ["./examples/shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro"]
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "app"]
      interval: 2s
      retries: 30

  mariadb:
    image: mariadb:10.11
    ports: ["127.0.0.1:3306:3306"]
    environment:
      MARIADB_RANDOM_ROOT_PASSWORD: "1"
      MARIADB_USER: app
      MARIADB_PASSWORD: example
      MARIADB_DATABASE: ledger
    healthcheck:
      test: ["CMD", "healthcheck.sh", "--connect", "--innodb_initialized"]
      interval: 2s
      retries: 30

  ismstream:
    build: .
    stop_grace_period: 40s
    volumes:
      - ./ismstream.yaml:/home/ismstream/ismstream.yaml:ro
      - ./topics:/home/ismstream/topics:ro
    environment:
      KAFKA: kafka:19092
      POSTGRES: postgres
      MARIADB: mariadb
    depends_on:
      kafka: {condition: service_started}
      postgres: {condition: service_healthy}
      mariadb: {condition: service_healthy}
