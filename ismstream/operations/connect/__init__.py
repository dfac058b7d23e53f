"""`ismstream from-connect`: from the configs and offsets of Kafka Connect's connectors to topic configs."""
