"""`ismstream from-connect`: from the configs of Kafka Connect's JDBC connectors to topic configs."""
