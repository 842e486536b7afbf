CREATE TABLE IF NOT EXISTS revenue (order_id bigint NOT NULL, cents integer NOT NULL);
