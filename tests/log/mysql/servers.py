from tests.servers import MySql


def is_mariadb(database):
    return not isinstance(database.server, MySql)
