# Two sets of workers, each with a console. docs/deploying.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ismstream
spec:
  replicas: 2
  strategy:
    type: Recreate  # All hosts of a project are upgraded together.
  selector:
    matchLabels: {app: ismstream}
  template:
    metadata:
      labels: {app: ismstream}
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ismstream
          image: ismstream:latest
          args: [-C, /project, run, --listen, "0.0.0.0:6066", --log-format, json]
          envFrom:
            - secretRef: {name: ismstream}
          ports:
            - {name: console, containerPort: 6066}
          # /healthz and /readyz fail for a target that is down, which is when the console is needed.
          startupProbe:
            httpGet: {path: /livez, port: console}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: console}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 4
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: work, mountPath: /project}
            - {name: settings, mountPath: /project/ismstream.yaml, subPath: ismstream.yaml}
            - {name: topics, mountPath: /project/topics}
            - {name: temporary, mountPath: /tmp}
      volumes:
        - {name: work, emptyDir: {}}
        - {name: temporary, emptyDir: {}}
        - {name: settings, configMap: {name: ismstream}}
        - {name: topics, configMap: {name: ismstream-topics}}
---
apiVersion: v1
kind: Service
metadata:
  name: ismstream
spec:
  selector: {app: ismstream}
  ports:
    - {name: console, port: 6066, targetPort: console}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ismstream
data:
  ismstream.yaml: |
    kafka: {bootstrap.servers: "kafka:9092"}
    state: "postgresql://ismstream:${STATE_PASSWORD}@postgres/ismstream"
    console: {token: "${CONSOLE_TOKEN}"}
    systems:
      shop: "postgresql://app:${SHOP_PASSWORD}@shop/shop"
      warehouse: "postgresql://app:${WAREHOUSE_PASSWORD}@warehouse/warehouse"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ismstream-topics
data:
  shop.yaml: |
    source: {system: shop, follow: log}
    sinks:
      warehouse: {system: warehouse, create: true, new_columns: add}
