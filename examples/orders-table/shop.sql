CREATE TABLE IF NOT EXISTS orders (id bigint PRIMARY KEY, cents integer NOT NULL);
