"""The same rows and servers for the COPY pipe, ismstream, dlt and Kafka Connect."""
