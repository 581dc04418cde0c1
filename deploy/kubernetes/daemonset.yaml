apiVersion: v1
kind: Namespace
metadata:
  name: npud
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: npud
  namespace: npud
data:
  npud.toml: |
    # Any pod that mounts /run/npud may connect, whichever uid it runs as.
    socket-mode = "666"
    log-format = "json"
    metrics = "0.0.0.0:9433"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: npud
  namespace: npud
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: npud
  # A restart keeps the resident sets but ends every lease, so you choose when each pod is replaced.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: npud
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9433"
    spec:
      # Label the nodes that have NPUs: kubectl label node NODE npud=enabled
      nodeSelector:
        npud: enabled
      # To share memory, the daemon must see its clients' pids in the host's initial pid namespace.
      hostPID: true
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      # Service links add variables, and a service named npud would add NPUD_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      containers:
        - name: npud
          image: npud:0.1.0
          args: [serve, --config, /etc/npud/npud.toml, --keeper-dir, /run/npud.keepers]
          securityContext:
            # The driver gives a chip to one mount namespace, unless the process is fully
            # privileged. Otherwise the daemon and its clients' pods could not use the same chip.
            privileged: true
          ports:
            - name: metrics
              containerPort: 9433
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          # A failed chip does not fail these probes, so the leases on other chips stay.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: socket, mountPath: /run/npud}
            - {name: keepers, mountPath: /run/npud.keepers}
            - {name: config, mountPath: /etc/npud, readOnly: true}
            - {name: ascend, mountPath: /usr/local/Ascend, readOnly: true}
            - {name: install-info, mountPath: /etc/ascend_install.info, readOnly: true}
            - {name: logs, mountPath: /var/log/npud}
      volumes:
        - name: socket
          hostPath: {path: /run/npud, type: DirectoryOrCreate}
        - name: keepers
          hostPath: {path: /run/npud.keepers, type: DirectoryOrCreate}
        - name: config
          configMap: {name: npud}
        - name: ascend
          hostPath: {path: /usr/local/Ascend, type: Directory}
        - name: install-info
          hostPath: {path: /etc/ascend_install.info, type: File}
        - name: logs
          hostPath: {path: /var/log/npud, type: DirectoryOrCreate}
---
# The keepers hold the resident sets. They have a pod of their own, so the sets outlive the daemon's pod.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: npud-keeper
  namespace: npud
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: npud-keeper
  # Replacing this pod drops the node's resident sets. A newer daemon works with an older keeper.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: npud-keeper
    spec:
      nodeSelector:
        npud: enabled
      # The daemon and its keepers must see the same pids.
      hostPID: true
      # With this class, the kubelet does not evict the pod, and the OOM killer takes it among the last.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      containers:
        # There is no probe and no memory limit, because either could kill the keepers.
        - name: keeper
          image: npud:0.1.0
          # This pod does not read the ConfigMap, which may have keys of a newer daemon.
          args: [keeper, --keeper-dir, /run/npud.keepers]
          securityContext:
            # As for the daemon, this exempts the keepers from the driver's rule on mount namespaces.
            privileged: true
          resources:
            requests: {cpu: 50m, memory: 512Mi}
          volumeMounts:
            - {name: keepers, mountPath: /run/npud.keepers}
            - {name: ascend, mountPath: /usr/local/Ascend, readOnly: true}
            - {name: install-info, mountPath: /etc/ascend_install.info, readOnly: true}
            - {name: logs, mountPath: /var/log/npud}
      volumes:
        # Never mount this folder in a client's pod. Root in that pod could then control the keepers.
        - name: keepers
          hostPath: {path: /run/npud.keepers, type: DirectoryOrCreate}
        - name: ascend
          hostPath: {path: /usr/local/Ascend, type: Directory}
        - name: install-info
          hostPath: {path: /etc/ascend_install.info, type: File}
        - name: logs
          hostPath: {path: /var/log/npud, type: DirectoryOrCreate}
