-- A state database as version 1 wrote it. Never edit this: every later version must open it.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, token TEXT NOT NULL UNIQUE, user TEXT NOT NULL,
    queue TEXT NOT NULL, state TEXT NOT NULL, ended REAL, entry BLOB NOT NULL
);
CREATE INDEX jobs_by_state ON jobs (state, id, user, queue);
CREATE INDEX jobs_by_end ON jobs (ended, user, queue, state);
CREATE TABLE commands (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, command BLOB NOT NULL);
CREATE TABLE tasks (
    job INTEGER REFERENCES jobs ON DELETE CASCADE, number INTEGER, task BLOB NOT NULL, PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
PRAGMA user_version = 1;
INSERT INTO jobs VALUES (1, '0:2a381e61ec92476312090813ef317f58', 'root', 'root.default', 'failed', 1698791070.772883, CAST('{"job":{"id":1,"name":"first","user":"root","queue":"root.default","request":{"cpus":1.0,"memory":1073741824,"gpus":0.0,"gpu_memory":0,"time":60.0,"queue":null,"priority":0,"name":"first","count":1,"gang":false,"aligned":false,"after":[]},"submitted":1698791070.719344,"attached":false,"state":"failed","started":1698791070.7298675,"ended":1698791070.772883,"running":0,"completed":0,"failed":1,"exit_status":3,"reason":null},"owner":{"name":"root","uid":0,"gid":0,"gids":[0],"groups":["root"]},"queued":1698791070.7193558,"verdict":{"state":"failed","exit_status":3,"reason":null},"stopping":false}' AS BLOB));
INSERT INTO jobs VALUES (2, '0:25ccbc19c8ed0b82a19a1fd42f3615f6', 'root', 'root.default', 'running', NULL, CAST('{"job":{"id":2,"name":"sh","user":"root","queue":"root.default","request":{"cpus":2.0,"memory":0,"gpus":1.0,"gpu_memory":0,"time":null,"queue":null,"priority":0,"name":null,"count":3,"gang":false,"aligned":false,"after":[]},"submitted":1698791070.7775133,"attached":false,"state":"running","started":1698791070.7789428,"ended":null,"running":1,"completed":1,"failed":0,"exit_status":null,"reason":null},"owner":{"name":"root","uid":0,"gid":0,"gids":[0],"groups":["root"]},"queued":1698791070.7775218,"verdict":null,"stopping":false}' AS BLOB));
INSERT INTO jobs VALUES (3, '0:c2384c2eb838b7e993bd146510985585', 'root', 'root.default', 'waiting', NULL, CAST('{"job":{"id":3,"name":"sh","user":"root","queue":"root.default","request":{"cpus":1.0,"memory":0,"gpus":0.5,"gpu_memory":0,"time":null,"queue":null,"priority":0,"name":null,"count":1,"gang":false,"aligned":false,"after":[]},"submitted":1698791070.8609638,"attached":false,"state":"waiting","started":null,"ended":null,"running":0,"completed":0,"failed":0,"exit_status":null,"reason":null},"owner":{"name":"root","uid":0,"gid":0,"gids":[0],"groups":["root"]},"queued":1698791070.8609774,"verdict":null,"stopping":false}' AS BLOB));
INSERT INTO jobs VALUES (4, '0:c25dc4cb23c93ee25e7c6052f56e6526', 'root', 'root.default', 'waiting', NULL, CAST('{"job":{"id":4,"name":"sh","user":"root","queue":"root.default","request":{"cpus":1.0,"memory":0,"gpus":0.0,"gpu_memory":0,"time":null,"queue":null,"priority":0,"name":null,"count":1,"gang":false,"aligned":false,"after":[3]},"submitted":1698791070.8709278,"attached":false,"state":"waiting","started":null,"ended":null,"running":0,"completed":0,"failed":0,"exit_status":null,"reason":null},"owner":{"name":"root","uid":0,"gid":0,"gids":[0],"groups":["root"]},"queued":null,"verdict":null,"stopping":false}' AS BLOB));
INSERT INTO commands VALUES (1, CAST('{"words":["c2g=","LWM=","ZXhpdCAz"],"folder":"Lw==","environment":{"UEFUSA==":"L2JpbjovdXNyL2Jpbg==","UFdE":"Lw=="},"umask":18}' AS BLOB));
INSERT INTO commands VALUES (2, CAST('{"words":["c2g=","LWM=","ZWNobyAkTU9PUkFHRV9UQVNLX0lOREVYOyBbICRNT09SQUdFX1RBU0tfSU5ERVggIT0gMSBdIHx8IHNsZWVwIDYwMA=="],"folder":"Lw==","environment":{"UEFUSA==":"L2JpbjovdXNyL2Jpbg==","UFdE":"Lw=="},"umask":18}' AS BLOB));
INSERT INTO commands VALUES (3, CAST('{"words":["c2g=","LWM=","ZWNobyBsYXRlcg=="],"folder":"Lw==","environment":{"UEFUSA==":"L2JpbjovdXNyL2Jpbg==","UFdE":"Lw=="},"umask":18}' AS BLOB));
INSERT INTO commands VALUES (4, CAST('{"words":["c2g=","LWM=","dHJ1ZQ=="],"folder":"Lw==","environment":{"UEFUSA==":"L2JpbjovdXNyL2Jpbg==","UFdE":"Lw=="},"umask":18}' AS BLOB));
INSERT INTO tasks VALUES (1, 0, CAST('{"index":0,"state":"failed","since":1698791070.772883,"starts":1,"cpus":[0],"numa":[0],"devices":[],"exit_status":3,"reason":null}' AS BLOB));
INSERT INTO tasks VALUES (2, 0, CAST('{"index":0,"state":"completed","since":1698791070.7916803,"starts":1,"cpus":[0,1],"numa":[0,1],"devices":["GPU-00000000"],"exit_status":0,"reason":null}' AS BLOB));
INSERT INTO tasks VALUES (2, 1, CAST('{"index":1,"state":"running","since":1698791070.8674207,"starts":1,"cpus":[0,1],"numa":[0,1],"devices":["GPU-00000000"],"exit_status":null,"reason":null}' AS BLOB));
INSERT INTO facts VALUES ('boot', CAST('"0b238f29-dbe6-4b90-a703-3ced3d654c5b"' AS BLOB));
INSERT INTO facts VALUES ('memory', CAST('{"type":"restore","usage":{"root.default":{"root":0.11007327643883946}},"at":1698791070.8674207}' AS BLOB));
INSERT INTO facts VALUES ('settings', CAST('{"config":null,"topology":"/nowhere/machine.xml","grace":1.0,"keep_days":36500.0}' AS BLOB));
