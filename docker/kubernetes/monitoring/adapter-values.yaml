# Helm values for prometheus-adapter, which hands these series to the engines' autoscalers.
rules:
  external:
    - seriesQuery: '{__name__=~"gateway_queue_depth|gateway_in_flight", namespace!=""}'
      resources: {overrides: {namespace: {resource: namespace}}}
      # Not avg_over_time, which would go on counting pods that have gone.
      metricsQuery: sum(<<.Series>>{<<.LabelMatchers>>})
