# The example project. Its defaults reach the servers of docker-compose.yml from the host.
kafka:
  bootstrap.servers: ${KAFKA:-127.0.0.1:9092}
state:
  url: postgresql://app@${POSTGRES:-127.0.0.1}/ismstream
  password: ${DATABASE_PASSWORD:-example}
systems:
  shop:
    url: postgresql://app@${POSTGRES:-127.0.0.1}/shop
    password: ${DATABASE_PASSWORD:-example}
  warehouse:
    url: postgresql://app@${POSTGRES:-127.0.0.1}/warehouse
    password: ${DATABASE_PASSWORD:-example}
  ledger:
    url: mysql://app@${MARIADB:-127.0.0.1}/ledger
    password: ${DATABASE_PASSWORD:-example}
