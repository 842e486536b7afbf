# Two workers of an image that has the app as a layer. README.md shows that image and the secret.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
    spec:
      # The app's `shutdown`, which is 25s by default, and 15s to hand back what is left.
      terminationGracePeriodSeconds: 40
      # A service named "moonpost" would otherwise set variables that begin with MOONPOST_.
      enableServiceLinks: false
      containers:
        - name: worker
          image: shop:1
          env:
            - { name: MOONPOST_AMQP_URL_FILE, value: /run/secrets/shop/amqp-url }
            - { name: MOONPOST_REDIS_URL_FILE, value: /run/secrets/shop/redis-url }
            - { name: MOONPOST_ADMIN_TOKEN_FILE, value: /run/secrets/shop/admin-token }
            - { name: MOONPOST_ADMIN, value: "0.0.0.0:8479" }
            - { name: MOONPOST_LOG_FORMAT, value: json }
          ports:
            - { name: admin, containerPort: 8479 }
          # /healthz answers while the servers are away too, so an outage restarts no worker.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            # Above the worst case for the default limits, which docs/guarantees.md gives.
            limits: { memory: 1536Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: secrets, mountPath: /run/secrets/shop, readOnly: true }
      volumes:
        - name: secrets
          secret: { secretName: shop }
