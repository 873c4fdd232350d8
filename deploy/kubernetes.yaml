# Three nodes with their own volumes. It needs the Secret sheepgroup-key; see docs/containers.md.
apiVersion: v1
kind: Service
metadata:
  name: sheepgroup
spec:
  clusterIP: None
  # No pod is ready before it has found the others, so their names must resolve first.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: sheepgroup}
  ports:
    - {name: api, port: 7000}
    - {name: metrics, port: 7200}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sheepgroup
spec:
  serviceName: sheepgroup
  replicas: 3
  # A stopped cluster waits for all members of its last epoch, so one pod at a time would never start.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: sheepgroup}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sheepgroup}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        # Each node counts as a zone of its own, so two on a machine would put two copies there.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: sheepgroup}
      securityContext:
        runAsNonRoot: true
        runAsUser: 20002
        runAsGroup: 20002
        fsGroup: 20003
        # By default every start would chown every file, and the store would take them for a copy.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sheepgroup
          image: registry.example.com/sheepgroup:1
          args:
            - serve
            - --dir=/data/node
            - --name=$(POD)
            - --listen=0.0.0.0:7000
            - --advertise=$(POD).$(DOMAIN)
            - --metrics=0.0.0.0:7200
            - --driver=knet:sheepgroup-0.$(DOMAIN):7000,sheepgroup-1.$(DOMAIN):7000,sheepgroup-2.$(DOMAIN):7000
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: DOMAIN, value: sheepgroup.$(NAMESPACE).svc}
          ports:
            - {name: api, containerPort: 7000}
            - {name: knet, containerPort: 7000, protocol: UDP}
            - {name: store, containerPort: 7100}
            - {name: metrics, containerPort: 7200}
          # A scrape goes through the daemon's event loop, and succeeds while the cluster waits.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 10
          # Ready means that every object has all its copies. Rollouts and evictions wait for that.
          readinessProbe:
            exec:
              command: [sheepgroup, cluster, wait, --recovered, --timeout=5]
            timeoutSeconds: 15
            failureThreshold: 1
          resources:
            # No CPU limit: to the others, a throttled node is a paused one.
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: key, mountPath: /etc/sheepgroup, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: key
          # 0440, for fsGroup. The default lets everybody read, and such a key is refused.
          secret: {secretName: sheepgroup-key, defaultMode: 288}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sheepgroup
spec:
  maxUnavailable: 1
  # While a copy is lacking no pod is ready, and yet each may be needed.
  unhealthyPodEvictionPolicy: IfHealthyBudget
  selector:
    matchLabels: {app.kubernetes.io/name: sheepgroup}
