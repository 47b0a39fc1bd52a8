apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
data:
  settings.yaml: |
    {{- include "stoker.settings" . | nindent 4 }}
  {{- if .Values.disaggregated.enabled }}
  router.yaml: |
    {{- include "stoker.routerSettings" . | nindent 4 }}
  {{- end }}
{{- if eq (int .Values.nodes) 1 }}
{{- $root := dict "Values" .Values "Release" .Release "Chart" .Chart }}
{{- $pod := dict "args" (include "stoker.serve" . | fromJsonArray) "resources" .Values.resources }}
{{- with .Values.disaggregated }}{{ if .enabled }}
  {{- $pod = dict "part" "front" "args" (include "stoker.route" $ | fromJsonArray) "resources" .router.resources }}
{{- end }}{{ end }}
{{- $pod = merge $pod $root }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "stoker.labels" $pod | nindent 6 }}
  template:
    {{- include "stoker.pod" $pod | nindent 4 }}
{{- end }}
